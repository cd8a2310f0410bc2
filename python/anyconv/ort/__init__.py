"""ONNX Runtime's Python interface for inference, on top of Session: `import anyconv.ort as onnxruntime`.

Start at `session.py`. A setting that only tunes ONNX Runtime is accepted and has no effect. One that would change a
result is honoured, or is an error.
"""

from __future__ import annotations

from ..randomness import seed as _seed
from . import capi as capi
from .binding import IOBinding
from .metadata import ModelMetadata, NodeArg
from .options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .providers import get_all_providers, get_available_providers, get_device
from .session import InferenceSession
from .values import OrtValue

__version__ = "1.32.0"  # of the ONNX Runtime whose interface this is, since programs compare it

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_version_string() -> str:
    return __version__


def set_seed(seed: int, /) -> None:
    """As `ac.seed`. Random operators then repeat their numbers, which are not those of ONNX Runtime."""
    _seed(seed)


def disable_telemetry_events() -> None:
    """Does nothing: anyconv has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing: anyconv needs neither CUDA nor cuDNN."""


def set_default_logger_severity(severity: int, /) -> None:
    """Does nothing: anyconv reports through Python's warnings."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Does nothing: anyconv reports through Python's warnings."""
