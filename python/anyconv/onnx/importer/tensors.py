"""Reads a file's initializers and value infos, as arrays and Ports."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import onnx
from onnx import TensorProto

from ...errors import ModelError, UnsupportedError
from ...graph import HOST, Array, DType
from ...graph.arrays import clean, computed_type
from ...graph.limits import require_rank, require_shape
from ...layers.base.ports import Port
from .external import read_external

_TYPES: dict[int, DType] = {
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.DOUBLE: np.dtype(np.float64),
    TensorProto.FLOAT16: np.dtype(np.float16),
    TensorProto.BOOL: np.dtype(np.bool_),
    **{
        getattr(TensorProto, f"{kind}{bits}"): np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}


def require_room(tensors: Iterable[tuple[str, TensorProto]]) -> None:
    """Any number of tensors may name the same bytes of an external file."""
    needed = 0
    for name, tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL and tensor.data_type in _TYPES:
            require_rank(f'"{name}"', len(tensor.dims))
            needed += max(math.prod(tensor.dims), 0) * computed_type(_TYPES[tensor.data_type]).itemsize
            if needed > HOST.capacity:
                raise ModelError(
                    f'"{name}" brings the external data to {needed:,} bytes; the limit for external '
                    f"data is the host's memory, {HOST.capacity:,}."
                )


def unsupported_type(code: int) -> str | None:
    """The name of an element type that ONNX has and anyconv has not."""
    is_unsupported = code and code not in _TYPES and code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_unsupported else None


def read_dtype(code: int, what: str) -> DType:
    if code in _TYPES:
        return _TYPES[code]
    if name := unsupported_type(code):
        raise UnsupportedError(f"{what} has the type {name}, which is not supported.")
    raise ModelError(f"{what} has no valid element type.")


def read_array(tensor: TensorProto, what: str, model_path: Path | None) -> Array:
    dtype = read_dtype(tensor.data_type, what)
    if any(size < 0 for size in tensor.dims):
        raise ModelError(f"{what} has the impossible shape {tuple(tensor.dims)}.")
    require_shape(what, tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL and model_path is None:
        raise ModelError(f"{what} lies in an external data file. Load the model by its path, so that it can be found.")
    try:
        if model_path and tensor.data_location == TensorProto.EXTERNAL:
            array = read_external(tensor, dtype, model_path)
        else:
            array = onnx.numpy_helper.to_array(tensor)
    except (onnx.checker.ValidationError, ValueError, TypeError, OSError, RuntimeError) as error:
        raise ModelError(f"{what}, of shape {tuple(tensor.dims)}, cannot be read: {error}") from None
    return clean(array, computed_type(dtype))


def read_port(name: str, declared: onnx.TypeProto) -> Port:
    kind = declared.WhichOneof("value")
    if kind == "sequence_type":
        item = read_port(name, declared.sequence_type.elem_type)
        if item.is_sequence or (item.dtype is not None and item.dtype != computed_type(item.dtype)):
            raise UnsupportedError(f'"{name}" is a sequence of other than float32, bool or integer tensors.')
        return Port(name, dtype=item.dtype, is_sequence=True)
    if kind not in (None, "tensor_type"):
        found = str(kind).removesuffix("_type")
        raise UnsupportedError(f'"{name}" has the type {found}; only tensors and sequences are supported.')
    tensor = declared.tensor_type
    require_rank(f'"{name}"', len(tensor.shape.dim))
    sizes = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in tensor.shape.dim)
    dtype = read_dtype(tensor.elem_type, f'"{name}"') if tensor.elem_type else None
    return Port(name, sizes if tensor.HasField("shape") else None, dtype)
