"""`anyconv train`: fine-tuning a pretrained classifier on an image folder."""

from __future__ import annotations

import glob
import hashlib
import io
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import losses, optim
from ..data import ImageFolder
from ..data.folder import ImageFiles
from ..errors import ModelError, UnsupportedError, some
from ..graph import Array
from ..layers.base.layer import Layer
from ..plot import drawing
from ..randomness import checked_seed
from ..saving import save
from ..session import Session
from ..system.files import atomic_write, remove_leftovers
from ..text import printable
from ..training.data_parallel.ranks import Ranks, together
from ..training.progress import History
from ..training.provenance import as_metadata
from . import options as shared
from .command import Command, Report, note, require_output
from .launch import launched_comm
from .opening import open_model
from .preprocessing import preprocessing_for
from .reading import note_error, readable_batches
from .transfer import Classifier

_HEAD_SPEEDUP = 10  # the new layer has everything to learn, and the others little
_KEPT_BYTES = 1 << 30  # of resized images, which need not be decoded again in each epoch
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


class _Run(NamedTuple):
    model: Classifier
    shape: tuple[int, ...]  # of one image
    names: Sequence[str]
    record: Mapping[str, str]  # for the model's metadata
    training: ImageFiles
    held_out: ImageFiles
    checkpoint: Path
    figure: Any  # None without matplotlib
    session: Session


def _fraction(text: str) -> float:
    if (value := shared.positive(text)) >= 1:
        raise ArgumentTypeError(f"expected a number between 0 and 1, such as 0.2, got {text!r}")
    return value


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="holds a folder of images for each class")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.onnx", help="the model to write")
    parser.add_argument(
        "--model", default="resnet18", help="to start from: an ONNX file, resnet18 (the default) or resnet50"
    )
    parser.add_argument("--features", metavar="TENSOR", help="what the new head reads; by default as the old one")
    parser.add_argument("--epochs", type=shared.count, default=6, help="passes over the images (6)")
    parser.add_argument("--batch-size", type=shared.count, default=16, help="images in a step (16)")
    parser.add_argument("--lr", type=shared.positive, default=3e-4, help="the highest learning rate (0.0003)")
    parser.add_argument("--hold-out", type=_fraction, default=0.2, help="the share kept back to measure on (0.2)")
    parser.add_argument("--no-flip", action="store_true", help="do not flip images horizontally, as for text")
    parser.add_argument("--seed", type=int, default=0, help="for the held-out images and the order of the others (0)")
    shared.add_device(parser)
    shared.add_preprocessing(parser)


def _check_layout(folder: ImageFolder, root: Path) -> None:
    first = next((name for name in folder.classes if name.lower().startswith("train")), None)
    if first and _SPLITS.issuperset(map(str.lower, folder.classes)):
        raise ModelError(f'The folders in "{root}" are parts of a data set, and not classes. Give "{root / first}".')
    if len(folder.classes) < 2:
        raise ModelError(f'"{root}" has only the class "{folder.classes[0]}", and a classifier needs two or more.')


def _check_images(splits: Sequence[ImageFiles], ranks: Ranks, batch_size: int) -> None:
    """Names all the bad ones now, and not one at each attempt. The good ones stay in memory, as far as they fit."""
    errors: list[ModelError] = []
    for images in splits:
        for _ in readable_batches(images, range(ranks.rank, len(images), ranks.size), batch_size, errors.append):
            pass
    for error in errors[:-1]:
        note_error(error)
    if errors:
        raise errors[-1]


def _held_out(folder: ImageFolder, root: Path, share: float, random: np.random.Generator) -> Array:
    """Which images training never sees: the same share of each class, one at least, and never all."""
    chosen = np.zeros(len(folder), bool)
    for label, name in enumerate(folder.classes):
        own = np.flatnonzero(folder.labels == label)
        if len(own) < 2:
            raise ModelError(f'"{root / name}" has one image, and a class needs two: to learn from, and to hold out.')
        chosen[random.permutation(own)[: min(max(1, round(share * len(own))), len(own) - 1)]] = True
    return chosen


def _checkpoint_path(options: Namespace, model: Layer, record: Mapping[str, str], paths: Sequence[Path]) -> Path:
    """Named after all that shapes the run, so that only the same run resumes from it."""
    recipe = [vars(options)[name] for name in ("features", "epochs", "batch_size", "lr", "hold_out", "no_flip", "seed")]
    files = [(path.relative_to(options.folder).parts, path.stat().st_size) for path in paths]
    digest = hashlib.sha256(ascii((recipe, files, record)).encode())
    for array in model.state_dict().values():
        digest.update(array.tobytes())
    return Path(options.output.with_suffix(f".{digest.hexdigest()[:8]}.checkpoint"))


def _blank_figure() -> Any:
    try:
        return drawing.matplotlib().figure.Figure(figsize=(15, 5), layout="constrained")
    except UnsupportedError as error:
        note(f"warning: There will be no plot of the training. {error}")
        return None


def _draw(figure: Any, path: Path, history: History, confusion: Array, names: Sequence[str]) -> None:
    *curves, matrix = figure.subplots(1, 3)
    drawing.curves(curves, history)
    drawing.confusion(matrix, confusion, names)
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png", dpi=100)


def _run(options: Namespace) -> Report | None:
    comm = launched_comm()
    # A mistake that only one rank meets ends them all, and only the first prints notes.
    with together(comm) as ranks, redirect_stderr(io.StringIO() if ranks.rank else sys.stderr):
        run = _prepare(options, ranks)
    rate = optim.OneCycleLR(options.lr, options.epochs * math.ceil(len(run.training) / options.batch_size))
    try:
        history = run.session.fit(
            run.training,
            loss=losses.CrossEntropy(),
            optimizer=optim.AdamW(rate, lr_scale={"head.*": _HEAD_SPEEDUP}),
            epochs=options.epochs,
            batch_size=options.batch_size,
            validation=run.held_out,
            checkpoint=run.checkpoint,
            seed=options.seed,
            comm=comm,
        )
        return None if ranks.rank else _finish(run, history, options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The same command resumes from {run.checkpoint}." * run.checkpoint.exists()) from None


def _prepare(options: Namespace, ranks: Ranks) -> _Run:
    require_output(options.output, ".onnx")
    folder = ImageFolder(options.folder)
    _check_layout(folder, options.folder)
    is_held_out = _held_out(folder, options.folder, options.hold_out, np.random.default_rng(checked_seed(options.seed)))
    start, figure = open_model(options.model, trained=True), _blank_figure()
    preprocessing = preprocessing_for(start, options, training=True)
    training, held_out = (
        preprocessing.dataset(
            [folder._paths[index] for index in indices.tolist()],
            folder.labels[indices].tolist(),
            flip=preprocessing.channels == 3 and not options.no_flip,
        )
        for indices in (np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
    )
    for each in (training, held_out):
        each._keep(_KEPT_BYTES * len(each) // len(folder))
    shape = (preprocessing.channels, *(preprocessing.size or ()))
    model = Classifier(start.as_onnx(), options.features, (1, *shape), len(folder.classes))
    record = as_metadata(preprocessing, folder.classes)
    checkpoint = _checkpoint_path(options, model, record, folder._paths)
    session = shared.session_for(model, options)
    if not checkpoint.exists():
        for other in checkpoint.parent.glob(f"{glob.escape(options.output.stem)}.{'[0-9a-f]' * 8}.checkpoint"):
            note(f"Starting afresh, since {other} is of a run with other options, images or weights.")
        _check_images((training, held_out), ranks, options.batch_size)
    return _Run(model, shape, folder.classes, record, training, held_out, checkpoint, figure, session)


def _finish(run: _Run, history: History, options: Namespace) -> Report:
    model, shape, names, record, training, held_out, checkpoint, figure, session = run
    found = session.evaluate(held_out, batch_size=options.batch_size)
    model.metadata.update(record)
    save(model, options.output, input_shapes=[("batch", *shape)], output_names=["logits"])
    plot = None if figure is None else options.output.with_suffix(".training.png")
    if plot is not None:
        _draw(figure, plot, history, found["confusion"], names)
    checkpoint.unlink(missing_ok=True)
    remove_leftovers(options.output)

    facts = {
        "model": str(options.output),
        "picture": plot and str(plot),
        "classes": names,
        "features": model.features,
        "cut_off": model.cut_off,
        "trained_on": len(training),
        "held_out": len(held_out),
        "accuracy": found["accuracy"],
        "confusion": found["confusion"].tolist() if options.json else None,
        "history": history,
    }
    cut = f"Cut off: {some(model.cut_off)}" if model.cut_off else "No layer was cut off"
    lines = [
        f'{cut}. The new head reads the {model.head.weight.shape[1]:,} channels of "{model.features}" (--features).',
        f"Trained on {len(training):,} images of {len(names):,} classes.",
        f"Of the {len(held_out):,} that were held out, it gets {found['accuracy']:.1%} right.",
        *([f"The curves and the confusion matrix are in {plot}."] if plot else []),
        f"The model is in {options.output}.",
    ]
    return Report(facts, "\n".join(map(printable, lines)))


TRAIN = Command(
    "train",
    "fine-tune a pretrained network on a folder of images for each class",
    "flowers/ -o flowers.onnx",
    _add_arguments,
    _run,
)
