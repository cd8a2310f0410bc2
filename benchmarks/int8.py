"""What `inference.py` needs for int8: the files that ONNX Runtime's quantizer writes, and a check of the results."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from engines import Array

PEERS = {"int8": ["onnxruntime", "openvino"], "int8-dynamic": ["onnxruntime"]}  # by `--precision`
CALIBRATION_BATCHES = 4
# One rounding that goes the other way changes many after it. So engines differ by about as much as each does from the
# float network, and it is those errors that are compared.
LARGEST_ERROR_RATIO = 1.5


def error_ratio(own: Array, theirs: Array, in_float: Array) -> float:
    return float(np.linalg.norm(own - in_float) / np.linalg.norm(theirs - in_float))


def quantized_file(source: Path, precision: str, shape: tuple[int, ...]) -> Path:
    path = source.with_stem(f"{source.stem}_{precision}")
    if not path.exists():
        quantize(source, path, shape, dynamic=precision == "int8-dynamic")
    return path


def quantize(source: Path, path: Path, shape: tuple[int, ...], *, dynamic: bool) -> None:
    """A static file is QDQ, with uint8 activations and an int8 scale for each filter: the peers' fastest form.

    A dynamic one has uint8 weights, on which ONNX Runtime's ConvInteger is fastest.
    """
    import onnxruntime
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)  # it warns of each layer that it leaves in float
    with tempfile.TemporaryDirectory() as folder:
        folded = Path(folder) / "folded.onnx"
        options = onnxruntime.SessionOptions()  # in some versions, `quant_pre_process` leaves BatchNorm unfolded
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        if dynamic:
            quantization.quantize_dynamic(folded, path, weight_type=quantization.QuantType.QUInt8)
            return
        name, rng = session.get_inputs()[0].name, np.random.default_rng(0)
        batches = ({name: rng.standard_normal(shape, np.float32)} for _ in range(CALIBRATION_BATCHES))

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> dict[str, Any] | None:
                return next(batches, None)

        quantization.quantize_static(
            folded, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
