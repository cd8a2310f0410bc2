"""The engines that are timed. Each loads an ONNX file at its best settings and returns a function that runs it.

An engine imports its library only when it is loaded, so that no process holds two of them.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Run = Callable[[Array], Array]


def load_anyconv(path: Path, threads: int) -> Run:
    import anyconv as ac

    session = ac.Session(path, threads=threads)
    return lambda x: np.asarray(session.run(x))


def load_onnxruntime(path: Path, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: np.asarray(session.run(None, {name: x})[0])


PEERS: dict[str, Callable[[Path, int], Run]] = {"onnxruntime": load_onnxruntime}
ENGINES = {"anyconv": load_anyconv, **PEERS}
