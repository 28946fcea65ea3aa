"""Sampling that does not depend on how the rows are chunked."""

import numpy as np

from milmd_dask.numerics.bag_reductions import rank_within_groups
from milmd_dask.types import Floats, Ints

BLOCK_SIDE = 10  # pixels. Blocks are sampled and held out whole, because neighbours are near-duplicates.


def hash_to_uniform(keys: Ints, seed: int) -> Floats:
    """Return a pseudorandom number in [0, 1) for each key. It depends only on the key and ``seed``."""
    state = (keys.astype(np.uint64) + np.uint64(seed % 2**32 << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((state >> np.uint64(11)) / 2.0**53)


def draw_stratified_order(codes: Ints, seed: int) -> Ints:
    """Return a random permutation that starts with one row per code, and whose prefixes are stratified."""
    ranks = rank_within_groups(codes, hash_to_uniform(np.arange(len(codes)), seed))
    return np.argsort(ranks / np.bincount(codes)[codes], kind="stable")


def select_evenly_spaced(count: int, limit: int) -> Ints:
    """Return at most ``limit`` evenly spaced indices of ``range(count)``."""
    return np.linspace(0, count - 1, min(count, limit)).astype(np.int64)
