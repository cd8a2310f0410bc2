"""`anyconv run`: inference on images or NumPy files."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.folder import ImageFiles
from ..data.images import upright_size
from ..data.masks import values_named
from ..errors import ModelError, ShapeError
from ..graph import Array
from ..onnx import OnnxModel
from ..session import Session
from ..text import printable
from ..training.provenance import recorded_classes
from . import arrays, masks
from . import options as shared
from .classes import class_names
from .command import Command, Report, require_output, show
from .network import Dataflow, is_vector
from .opening import PRETRAINED, Model, is_channels_last, open_model
from .preprocessing import preprocessing_for
from .reading import are_arrays, as_input, listed_images, readable_batches

_BATCH_SIZE = 8


def _add_arguments(parser: ArgumentParser) -> None:
    shared.add_model(parser, PRETRAINED)
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="images and folders of them, or .npy and .npz files"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .npy or .npz file for the model's outputs, or a folder for a segmenter's masks",
    )
    parser.add_argument("--top", type=shared.count, default=5, help="how many classes to show for an image (5)")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the names of the classes, one on each line")
    shared.add_device(parser)
    shared.add_preprocessing(parser)


def _named_outputs(session: Session, *inputs: Array) -> dict[str, Array]:
    result = session.run(*inputs)
    return dict(zip(session.output_names, result if isinstance(result, tuple) else [result], strict=True))


def _report_arrays(outputs: dict[str, Array], path: Path | None, **facts: object) -> Report:
    described: list[dict[str, Any]] = [
        {"name": name, "dtype": str(array.dtype), "shape": array.shape} for name, array in outputs.items()
    ]
    lines = [f"{printable(name)}: {array.dtype} {array.shape}" for name, array in outputs.items()]
    if path is not None:
        arrays.write_outputs(path, outputs)
        lines.append(printable(f"Written to {path}."))
        return Report({"outputs": described, "file": str(path), **facts}, "\n".join(lines))
    for each, array in zip(described, outputs.values(), strict=True):
        each["values"] = array.tolist()
    return Report({"outputs": described}, "\n".join(map("{}\n{}".format, lines, outputs.values())))


def _run_images(
    model: Model, session: Session, images: ImageFiles, batch_size: int
) -> Iterator[tuple[list[Path], dict[str, Array]]]:
    """A file that declares its batch gets just that many, with the last image repeated to fill it."""
    port = model.inputs[0]
    fixed = port.shape[0] if port.shape and isinstance(port.shape[0], int) else None
    for indices, x in readable_batches(images, range(len(images)), min(batch_size, fixed or batch_size)):
        count, paths = len(indices), [images._paths[index] for index in indices]
        x = as_input(x, paths, port)
        x = x if fixed is None else x.take(range(fixed), 0, mode="clip")
        outputs = _named_outputs(session, x)
        own = {name: array[:count] if array.shape[:1] == (len(x),) else array for name, array in outputs.items()}
        yield paths, own


def _probabilities(flow: Dataflow | None, outputs: dict[str, Array], count: int) -> Array:
    """From logits, unless the model ends in a softmax or a sigmoid of its own. The zoo's models have no `flow`."""
    name, scores = next(iter(outputs.items()))
    if len(outputs) > 1 or scores.shape[:1] != (count,) or not is_vector(scores.shape):
        found = ", ".join(f"{name} {array.shape}" for name, array in outputs.items())
        raise ShapeError(
            f"The model is no classifier: it gives {found}. Give -o outputs.npz, or for a segmenter -o masks/."
        )
    scores = scores.reshape(count, -1).astype(float)
    if flow and flow.ends_in(name, "Sigmoid"):  # each class has a probability of its own
        return scores
    if scores.shape[1] == 1:
        raise ShapeError("The model gives one number for an image, and no probability. Write it with -o outputs.npy.")
    if flow and not flow.ends_in_a_layer(name) and (scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=1e-2):
        return scores  # of a softmax, which may be spelled out or averaged
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _classify(model: Model, session: Session, images: ImageFiles, batch_size: int, options: Namespace) -> Report:
    """Text is shown as it comes, so that a long run can be watched, piped and cut short."""
    results: list[dict[str, Any]] = []
    names: Sequence[str] = ()
    flow = Dataflow(model.layer) if isinstance(model.layer, OnnxModel) else None
    is_binary = options.labels is None and len(recorded_classes(model.layer) or ()) == 2
    for paths, outputs in _run_images(model, session, images, batch_size):
        for path, row in zip(paths, _probabilities(flow, outputs, len(paths)), strict=True):
            if is_binary and len(row) == 1:  # a sigmoid gives the probability of label 1
                row = np.append(1 - row, row)
            names = names or class_names(model, options.labels, len(row))
            best = np.argsort(-row, kind="stable")[: options.top].tolist()
            top = [{"index": index, "class": names[index], "probability": row[index]} for index in best]
            results.append({"file": str(path), "top": top})
            if not options.json:
                show(str(path), *(f"  {row[index]:6.1%}  {names[index]}" for index in best))
    return Report({"pictures": results}, "", failed=len(results) < len(images))


def _store(model: Model, session: Session, images: ImageFiles, path: Path) -> Report:
    """One image at a time, since a detector's outputs need have no batch axis."""
    runs = list(_run_images(model, session, images, 1))
    if len(runs) < len(images):
        raise ModelError(f'"{path}" was not written, since its rows would not match the images.')
    joined = {}
    for name in session.output_names:
        results = [outputs[name] for _, outputs in runs]
        if len({result.shape for result in results}) > 1:
            raise ShapeError(f'The output "{name}" has another shape for each image. Run them one at a time.')
        joined[name] = np.concatenate(results) if results[0].shape[:1] == (1,) else np.stack(results)
    return _report_arrays(joined, path, pictures=list(map(str, images._paths)))


def _segment(model: Model, session: Session, images: ImageFiles, batch_size: int, options: Namespace) -> Report:
    targets, written = masks.mask_paths(options.inputs, images._paths, options.output), []
    values = values_named(recorded_classes(model.layer) or [])
    for paths, outputs in _run_images(model, session, images, batch_size):
        for path, scores in zip(paths, masks.class_scores(outputs, is_channels_last(model.inputs[0])), strict=True):
            classes = max(len(scores), 2) if scores.dtype.kind in "fb" else None
            own = values if values and len(values) == classes else (0, 255) if classes == 2 else None
            masks.write_mask(targets[path], masks.labels_of(scores, upright_size(path)), own)
            written.append({"file": str(path), "mask": str(targets[path])})
    text = printable(f"Masks written to {options.output}: {len(written):,}.")
    return Report({"pictures": written}, text, failed=len(written) < len(images))


def _is_folder(output: Path | None) -> bool:
    if output is None or output.suffix.lower() in arrays.SUFFIXES:
        return False
    return output.is_dir() or not (output.suffix or output.exists())


def _run(options: Namespace) -> Report:
    is_arrays = are_arrays(options)
    is_masks = not is_arrays and _is_folder(options.output)
    if options.output and not is_masks:
        require_output(options.output, *arrays.SUFFIXES)
    model = open_model(options.model, trained=True)
    session = shared.session_for(model.layer, options)
    if options.output:
        arrays.require_room(options.output, session.output_names)
    if is_arrays:
        inputs = arrays.read_inputs(options.inputs, session.input_names)
        return _report_arrays(_named_outputs(session, *inputs), options.output)
    paths = listed_images(options.inputs)
    preprocessing = preprocessing_for(model, options, training=False)
    if is_masks and preprocessing.pad:  # a mask must cover its image, and no more
        preprocessing = (
            preprocessing.whole(*preprocessing.size) if preprocessing.size else replace(preprocessing, pad=0)
        )
    images, batch_size = preprocessing.dataset(paths, [0] * len(paths)), _BATCH_SIZE if preprocessing.size else 1
    if is_masks:
        return _segment(model, session, images, batch_size, options)
    if options.output:
        return _store(model, session, images, options.output)
    return _classify(model, session, images, batch_size, options)


RUN = Command(
    "run", "classify or segment images, or run a model on arrays", "resnet18 cat.jpg photos/", _add_arguments, _run
)
