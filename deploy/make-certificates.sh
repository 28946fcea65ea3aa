#!/usr/bin/env bash
# Usage: make-certificates.sh NEW_DIRECTORY
# Makes a cluster's certificates, and Dask settings that use them: export DASK_CONFIG=NEW_DIRECTORY
set -euo pipefail
umask 077
settings=$(<"$(dirname "$0")/dask.yaml")
mkdir "${1:?Name a new directory for the certificates.}"
cd "$1"
echo '*' >.gitignore

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
openssl req -x509 "${new_key[@]}" -subj /CN=milmd-ca -days 365 -keyout ca.key -out ca.pem
# Dask checks neither host names nor roles, so one certificate serves scheduler, workers and clients.
openssl req "${new_key[@]}" -subj /CN=milmd-member -keyout member.pem -out member.csr
openssl x509 -req -in member.csr -CA ca.pem -CAkey ca.key -set_serial 1 -days 365 >>member.pem
rm ca.key member.csr # without the authority's key, nobody can sign another

echo "${settings//\/run\/secrets/"$PWD"}" >dask.yaml
