"""Write the chunks of a store's arrays, except those of an earlier run whose checksums are valid."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da

from milmd_dask.errors import StoreError
from milmd_dask.io.files.paths import get_filesystem
from milmd_dask.io.store.arrays import ZarrArray
from milmd_dask.parallel.blocks import Window, add_tuples
from milmd_dask.parallel.progress import log_status
from milmd_dask.parallel.regions import BlockReduction
from milmd_dask.types import Values

type ScoreCounter = Callable[[Values], list[int]]  # of a block of the array ``score``


def write_arrays(arrays: Mapping[ZarrArray, da.Array], counter: ScoreCounter | None, kind: str) -> list[int]:
    """Write each chunk that is missing or corrupt. Return the sum of ``counter`` over all chunks."""
    is_resumed = any(get_filesystem(target.location).exists(f"{target.location}/c") for target in arrays)
    if is_resumed:
        log_status("Resuming with the chunks that an earlier run wrote.")
    counts: list[int] = []
    for targets in _group_by_chunks(arrays):
        write = partial(_write_chunk, targets, counter)
        verify = partial(_verify_chunk, targets, counter) if is_resumed else None
        reduction = BlockReduction(write, add_tuples, verify, is_ordered=False)
        sources = [arrays[target] for target in targets]
        counts += reduction.run(sources, f"Writing the {kind}", f"write-{kind}")
    return counts


def _group_by_chunks(arrays: Mapping[ZarrArray, da.Array]) -> list[list[ZarrArray]]:
    """Group the arrays that one task can write together, so that their common inputs are computed once."""
    groups: dict[Any, list[ZarrArray]] = {}
    for target in sorted(arrays, key=lambda target: -len(target.shape)):
        chunks = arrays[target].chunks
        # A trailing axis of one chunk may have any length, or be absent.
        while len(chunks) > 1 and len(chunks[-1]) == 1:
            chunks = chunks[:-1]
        groups.setdefault(chunks, []).append(target)
    return list(groups.values())


def _write_chunk(
    targets: Sequence[ZarrArray], counter: ScoreCounter | None, window: Window, *blocks: Values
) -> list[int]:
    for target, block in zip(targets, blocks, strict=True):
        axes = zip(window, block.shape, strict=False)
        target.write(tuple(slice(part.start, part.start + length) for part, length in axes), block)
    return _count_scores(targets, counter, blocks)


def _verify_chunk(
    targets: Sequence[ZarrArray], counter: ScoreCounter | None, window: Window
) -> list[int] | None:
    """Read a chunk of each target, which verifies its checksum. Return the counts, or None if it fails."""
    axes = zip(window, targets[0].shape, strict=True)
    slices = tuple(slice(None) if part == slice(0, length) else part for part, length in axes)
    try:
        return _count_scores(targets, counter, [target[slices[: len(target.shape)]] for target in targets])
    except StoreError:
        return None


def _count_scores(
    targets: Sequence[ZarrArray], counter: ScoreCounter | None, blocks: Sequence[Values]
) -> list[int]:
    for target, block in zip(targets, blocks, strict=True):
        if counter and target.location.endswith("/score"):
            return counter(block)
    return []
