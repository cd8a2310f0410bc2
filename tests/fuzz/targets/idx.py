"""IDX files, plain and gzipped, through `ac.data.MNIST`."""

import math
import struct

import anyconv as ac
from fuzz.mutators import mutate_bytes, pick

SLICE = 150


def idx(shape, values, kind=8):
    return bytes([0, 0, kind, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + values


def case(rng, folder):
    shape = [pick(rng, [1, 2, 7]), pick(rng, [1, 5, 28]), pick(rng, [1, 6, 28])]
    files = {"images-idx3": idx(shape, rng.bytes(math.prod(shape))), "labels-idx1": idx(shape[:1], rng.bytes(shape[0]))}
    victim = pick(rng, list(files))
    for name, contents in files.items():
        (folder / f"train-{name}-ubyte").write_bytes(mutate_bytes(rng, contents, 16) if name == victim else contents)
    data = ac.data.MNIST(folder)
    data[0], data[-1]
