"""A target for the driver's own test: each seed has another way to end."""

import ctypes
import itertools

import anyconv as ac


def case(rng, folder):
    seed = rng.bit_generator.seed_seq.entropy
    if seed == 1:
        raise ac.ModelError("refused")
    if seed in (2, 3):
        raise KeyError(seed)
    if seed == 4:
        bytearray(8 << 30)
    if seed == 5:
        ctypes.string_at(0)
    if seed == 6:
        sum(itertools.repeat(0))
