"""The training and test files of CIFAR-10 and CIFAR-100, through `ac.data.CIFAR`."""

import gzip
import os

import anyconv as ac
from fuzz.datasets import options, use
from fuzz.mutators import mutate_bytes, pick

SLICE = 60
FORMS = [  # classes, whether for training, and the files
    (10, True, [f"data_batch_{number}.bin" for number in range(1, 6)]),
    (10, False, ["test_batch.bin"]),
    (100, True, ["train.bin"]),
    (100, False, ["test.bin"]),
]


def record(rng, classes):
    return bytes([*([rng.integers(20)] if classes == 100 else []), rng.integers(classes)]) + rng.bytes(3072)


def damage(rng, path, classes):
    match pick(rng, ["bytes"] * 12 + ["other kind", "other format", "huge", "folder", "missing"]):
        case "bytes":
            path.write_bytes(mutate_bytes(rng, path.read_bytes(), 2))
        case "other kind":
            path.write_bytes(record(rng, 110 - classes) * pick(rng, [1, 2]))
        case "other format":
            path.write_bytes(pick(rng, [b"", b"\x80\x02}q", b"<html>", gzip.compress(path.read_bytes())]))
        case "huge":  # a hole of terabytes takes no disk
            os.truncate(path, len(record(rng, classes)) * 2**29 + pick(rng, [0, 1]))
        case "folder":
            path.unlink()
            path.mkdir()
        case "missing":
            path.unlink()


def case(rng, folder):
    classes, train, names = pick(rng, FORMS)
    for name in names:
        (folder / name).write_bytes(b"".join(record(rng, classes) for _ in range(pick(rng, [1, 1, 3]))))
    damage(rng, folder / pick(rng, names), classes)
    use(rng, ac.data.CIFAR(folder, train=train, **options(rng)))
