"""Fingerprints of data, which tell a checkpoint or another MPI rank whether it has the same.

One covers all labels, a bounded sample of the inputs and a data set's preprocessing options, and no time, folder or
result of a transform. Checkpoints store them, so a part must be computed alike in every later release. Only the parts
that both sides have are compared.
"""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..data.dataset import Dataset, InMemory, Labelled
from ..data.folder import ImageFiles
from ..data.preprocessing import Preprocessing
from ..data.segmentation import SegmentationFolder
from ..graph import Array, DType
from ..graph.arrays import clean, edge_type, input_type
from ..system.files import reading

Fingerprint = dict[str, str]  # by the name of the part, as an error gives it. An iterable's has no parts.

_SAMPLES, _SHAPES = "number of samples", "shapes"
_OPTIONS = ("`colours`", "`resize`", "`crop`", "`mean`", "`std`")
_READABLE = (_SAMPLES, _SHAPES, *_OPTIONS)  # the others are digests
_RUNS, _RUN_LENGTH = 1 << 16, 64  # the sample of a large array
_FILES, _FILE_BYTES = 256, 1 << 16  # the sample of a folder
_CHUNK = 1 << 16  # elements that are converted at a time


def of_arrays(x: Sequence[Array], y: Sequence[Array]) -> Fingerprint:
    """The memory's order does not count, nor a type beyond the one that the model gets."""
    return {
        _SAMPLES: str(len((*x, *y)[0])),
        _SHAPES: ", ".join(str(array.shape[1:]) for array in (*x, *y)),
        "labels": of_targets(y),
        "inputs": _digest(chunk for array in x for chunk in _sampled(array, input_type(array.dtype))),
    }


def of_targets(y: Sequence[Array]) -> str:
    return _digest(chunk for array in y for chunk in _whole(array, edge_type(array.dtype)))


def of_length(samples: int) -> Fingerprint:
    return {_SAMPLES: str(samples)}


def of_dataset(dataset: Dataset) -> Fingerprint:
    parts = of_length(len(dataset))
    if isinstance(dataset, Labelled):
        parts["labels"] = of_targets([dataset.labels])
    elif isinstance(dataset, SegmentationFolder):
        parts["masks"] = _digest(_file_samples([survey.path for survey in dataset._surveys]))
    parts |= _of_options(Preprocessing.of(dataset))
    if (classes := getattr(dataset, "classes", None)) is not None:
        parts["class names"] = _of_names(classes)
    if isinstance(dataset, InMemory):
        pixels = dataset._pixels
        parts |= {_SHAPES: str(pixels.shape[1:]), "inputs": _digest(_sampled(pixels, pixels.dtype))}
    elif isinstance(dataset, (ImageFiles, SegmentationFolder)):
        paths = dataset._paths
        parts["file names"] = _of_names(path.name for path in paths)
        parts["inputs"] = _digest(_file_samples(paths))
    return parts


def _of_options(options: Preprocessing) -> Fingerprint:
    """One number counts as the same number for each channel. `pad` and `flip` are augmentation."""
    mean, std = (list(each[:1] if len(set(each)) == 1 else each) for each in (options.mean, options.std))
    values = options.colours, options.resize, options.crop, mean, std
    return {name: json.dumps(value) for name, value in zip(_OPTIONS, values, strict=True)}


def difference(first: Fingerprint, second: Fingerprint) -> str | None:
    """Such as "its labels and its inputs"."""
    parts = [part for part in first if second.get(part, first[part]) != first[part]]
    parts = [part for part in (_SAMPLES, _SHAPES) if part in parts][:1] or parts  # either changes the digests too
    shown = {part: f" ({first[part]} against {second[part]})" for part in parts if part in _READABLE}
    return " and ".join(f"its {part}{shown.get(part, '')}" for part in parts) or None


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _of_names(names: Iterable[str]) -> str:
    """A copy on macOS may store accents apart from their letters."""
    return _digest(unicodedata.normalize("NFC", name).encode(errors="surrogatepass") + b"\0" for name in names)


def _whole(array: Array, dtype: DType) -> Iterator[bytes]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _CHUNK):
        yield clean(flat[start : start + _CHUNK], dtype).tobytes()


def _sampled(array: Array, dtype: DType) -> Iterator[bytes]:
    """A run of elements from each of equal stretches. Its place there varies, or all might lie on an image's border."""
    if array.size <= _RUNS * _RUN_LENGTH:
        yield from _whole(array, dtype)
        return
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    runs, (stretch, rest) = np.arange(_RUNS, dtype=np.int64), divmod(array.size, _RUNS)
    starts = runs * stretch + runs * rest // _RUNS + runs * 2_654_435_761 % (stretch - _RUN_LENGTH + 1)
    for group in starts.reshape(-1, _CHUNK // _RUN_LENGTH, 1):
        yield clean(flat[(group + np.arange(_RUN_LENGTH)).ravel()], dtype).tobytes()


def _file_samples(paths: Sequence[Path]) -> Iterator[bytes]:
    """Every file's size, and the middle of some."""
    step = -(-len(paths) // _FILES)
    for index, path in enumerate(paths):
        with reading(path):
            size = path.stat().st_size
            yield size.to_bytes(8, "little")
            if index % step == 0:
                with path.open("rb") as file:
                    file.seek(max(0, size - _FILE_BYTES) // 2)
                    yield file.read(_FILE_BYTES)
