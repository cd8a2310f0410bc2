"""IDX files, plain and gzipped, through `ac.data.MNIST`."""

import functools
import gzip
import math
import struct

import anyconv as ac
from fuzz.datasets import options, use
from fuzz.mutators import INTEGERS, mutate_bytes, pick

SLICE = 120


def header(shape):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


@functools.cache
def zeros():
    """16 MiB in 16 KiB. Gzip files can be joined."""
    return gzip.compress(bytes(16 << 20))


def damaged(rng, shape, values):
    contents, odd = header(shape) + values, [pick(rng, [size, pick(rng, INTEGERS) % 2**32]) for size in shape]
    match pick(rng, ["plain"] * 4 + ["inside", "outside"] * 3 + ["sizes", "members", "bomb"]):
        case "plain":
            return mutate_bytes(rng, contents, 16)
        case "inside":
            return gzip.compress(mutate_bytes(rng, contents, 16), mtime=0)
        case "outside":
            return mutate_bytes(rng, gzip.compress(contents, pick(rng, [0, 1, 9]), mtime=0), 24)
        case "sizes":
            return pick(rng, [bytes, gzip.compress])(header(pick(rng, [odd, shape[::-1]])) + values)
        case "members":
            at = rng.integers(len(contents))
            return gzip.compress(contents[:at]) + bytes(pick(rng, [0, 100])) + gzip.compress(contents[at:])
        case "bomb":
            truthful = [2**30] if len(shape) == 1 else [2**10] * 3
            return gzip.compress(header(pick(rng, [shape, odd, truthful]))) + zeros() * 64


def case(rng, folder):
    shape, train = [pick(rng, [1, 2, 7]), pick(rng, [1, 5, 28]), pick(rng, [1, 6, 28])], rng.random() < 0.5
    shapes, victims = {"images-idx3": shape, "labels-idx1": shape[:1]}, pick(rng, [[0], [0], [1], [0, 1]])
    for index, (name, sizes) in enumerate(shapes.items()):
        values = bytes(rng.integers(10 if index else 256, size=math.prod(sizes), dtype="uint8"))
        path = folder / f"{'train' if train else 't10k'}-{name}-ubyte{pick(rng, ['', '.gz'])}"
        path.write_bytes(damaged(rng, sizes, values) if index in victims else header(sizes) + values)
    use(rng, ac.data.MNIST(folder, train=train, **options(rng)))
