"""A counter-based random generator (SplitMix64), the same on every device and with any number of threads."""

from __future__ import annotations

import math

import numpy as np

from ...graph import INT, Array, Edge, Primitive, Shape, Spec, as_edge, current_tape
from ...randomness import fresh_seed
from .scalar import ADD
from .views import permute

_INCREMENT = 0x9E3779B97F4A7C15


def _splitmix(seed: Array, *, shape: Shape, stream: int) -> Array:
    """Element i, in C order, is the top 24 bits of SplitMix64's output number `stream * 2**40 + i`."""
    counter = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(stream << 40)
    bits = seed.astype(np.uint64) + counter * np.uint64(_INCREMENT)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: Array = (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
    return result.reshape(shape)


# (seed: int64 of shape (1,)) -> float32 in [0, 1), with the attributes `shape` and `stream`
UNIFORM = Primitive("uniform", lambda seed, *, shape, stream: Spec(shape), evaluate=_splitmix)


def skipping(seed: Edge, count: int) -> Edge:
    """The seed whose streams start `count` numbers later."""
    return ADD(seed, as_edge(np.uint64(count * _INCREMENT % 2**64).view(INT))) if count else seed


def uniform(shape: Shape) -> Edge:
    """Numbers that are new in each run, and independent of the trace's other random nodes."""
    tape = current_tape()
    if tape.compute is not None:  # in a tail, which has the values at once
        return UNIFORM(as_edge([fresh_seed()]), shape=shape, stream=0)
    if tape.seed is None:
        tape.seed = Edge((1,), INT)
    tape.streams += 1
    if len(shape) != 4:
        return UNIFORM(tape.seed, shape=shape, stream=tape.streams)
    channels_last = UNIFORM(tape.seed, shape=(shape[0], *shape[2:], shape[1]), stream=tape.streams)  # as images lie
    return permute(channels_last, (0, 3, 1, 2))
