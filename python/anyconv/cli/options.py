"""The options that several subcommands have."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable

from ..backends import PRECISIONS, Settings
from ..hardware import resolve
from ..layers.base.layer import Layer
from ..runner import Runner
from ..session import Session
from .opening import ZOO
from .scales import SCALES


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def numbers(text: str) -> tuple[float, ...]:
    try:
        fractions = (part.partition("/") for part in text.strip("()[] ").split(","))
        values = tuple(float(above) / float(below or 1) for above, _, below in fractions)
    except (ValueError, ZeroDivisionError):
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise ArgumentTypeError(f"expected numbers such as 0.5, 1/255 or 0.48,0.45,0.4, got {text!r}")
    return values


def positive(text: str) -> float:
    first, *others = numbers(text)
    if others or first <= 0:
        raise ArgumentTypeError(f"expected one number above 0, with a point for its decimals, got {text!r}")
    return first


def shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("()[], ")
    return () if sizes in ("", "scalar") else tuple(map(count, re.split("[,xX\N{MULTIPLICATION SIGN}]", sizes)))


def add_model(parser: ArgumentParser, names: Iterable[str] = ZOO) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"an ONNX file, or one of {', '.join(names)}")


def add_shapes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        help="such as 8x3x224x224 or scalar, once for each input; by default the model's, with a batch of 1",
    )


def add_threads(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=count, help="on the CPU; by default all cores")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), gpu, gpu:1, opencl or auto")
    add_threads(parser)
    parser.add_argument(
        "--precision", choices=tuple(PRECISIONS), default="fp32", help="the lowest that the device may use (fp32)"
    )


def add_preprocessing(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("images", "By default as the model's metadata says.")
    group.add_argument("--size", type=shape, help="a side, or HEIGHTxWIDTH")
    group.add_argument(
        "--scale", choices=SCALES, help="; ".join(f"{name}: {scale.meaning}" for name, scale in SCALES.items())
    )
    group.add_argument("--mean", type=numbers, help="one number, or R,G,B: a pixel becomes (value / 255 - mean) / std")
    group.add_argument("--std", type=numbers, help="likewise; --mean 0 --std 1/255 gives values from 0 to 255")
    group.add_argument("--bgr", action="store_true", help="the model takes blue first, and --mean and --std are B,G,R")


def runner_for(model: Layer, options: Namespace) -> Runner:
    """It has the plans and the engine that `session_for` would."""
    return Runner(model, resolve([options.device]), Settings(options.threads, options.precision))


def session_for(model: Layer, options: Namespace) -> Session:
    return Session(model, options.device, threads=options.threads, precision=options.precision)
