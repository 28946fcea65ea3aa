#!/usr/bin/env bash
# Runs one milmd command on a Dask cluster that lasts as long as the job, with a worker for each task.
# Usage: sbatch --mem-per-cpu 2G job.sbatch fit bags.zarr model.zarr
# No directive sets the memory, because sbatch would then reject the other of --mem and --mem-per-cpu.
#SBATCH --job-name=milmd
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
set -euo pipefail
deploy=${MILMD_DEPLOY:?set it to the deploy directory of the checkout} # SLURM runs a copy of this script
network=(${MILMD_INTERFACE:+--interface "$MILMD_INTERFACE"})

# The working directory is one that every node sees.
private=$(mktemp --directory "$PWD/.milmd-job-XXXXXX")
trap 'jobs -p | xargs --no-run-if-empty kill || true; wait; rm -r "$private"' EXIT
export DASK_CONFIG=$private/tls NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$HOME/.cache/milmd-numba}
"$deploy/make-certificates.sh" "$DASK_CONFIG"

scheduler=$private/scheduler.json
"$deploy/start-dask.sh" scheduler --scheduler-file "$scheduler" --port 0 "${network[@]}" &
until [[ -s $scheduler ]]; do
    kill -0 $! # ends the job if the scheduler has died
    sleep 1
done

# SLURM sets each of these only if it was asked for. With neither size, Dask reads the task's own limit.
threads=${SLURM_CPUS_PER_TASK:-1}
memory=auto
if ((${SLURM_MEM_PER_CPU:-0})); then
    memory=$((threads * SLURM_MEM_PER_CPU))MiB
elif ((${SLURM_MEM_PER_NODE:-0})); then
    # Shared among the tasks of the fullest node, from a list such as "2(x3),4".
    tasks=$(tr , '\n' <<<"${SLURM_TASKS_PER_NODE:-${SLURM_NTASKS:-1}}" | cut -d '(' -f 1 | sort -n | tail -n 1)
    memory=$((SLURM_MEM_PER_NODE / tasks))MiB
fi
srun --cpus-per-task "$threads" "$deploy/start-dask.sh" worker \
    --scheduler-file "$scheduler" "${network[@]}" --nthreads "$threads" --memory-limit "$memory" &

milmd "$@" --scheduler "$scheduler"
