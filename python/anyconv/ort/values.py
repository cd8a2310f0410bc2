"""OrtValue: a tensor, which is always in host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx import TensorProto, helper

from ..graph import Array, DType
from . import errors


def as_dtype(element_type: Any) -> DType:
    """Of a NumPy type, or of ONNX's number for one."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type)


def type_string(element_type: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element_type).lower()})"


def array_at(address: int, device_type: str, element_type: Any, shape: Sequence[int]) -> Array:
    """A view of memory that the caller keeps alive."""
    if device_type != "cpu":
        raise errors.NotImplemented(
            f'OpenCL cannot read a pointer to "{device_type}" memory. Bind an OrtValue, or a buffer on the "cpu".'
        )
    dtype, count = as_dtype(element_type), math.prod(shape)
    if count and not address:
        raise errors.InvalidArgument(f"The pointer to a buffer of shape {tuple(shape)} is null.")
    memory = (ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class OrtValue:
    """One that is made for a GPU is on the "cpu" too, and says so. A session copies it at each run."""

    def __init__(self, array: Array) -> None:
        if isinstance(array, list):
            raise errors.NotImplemented("An OrtValue holds one tensor. Use `run`, which gives a sequence as a list.")
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """For the "cpu" it shares a contiguous array's memory. For any other device it is a copy."""
        return cls(np.asarray(numpy_obj, order="C") if device_type == "cpu" else np.array(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a contiguous tensor on the host."""
        try:
            array = np.from_dlpack(data)
        except (BufferError, RuntimeError) as error:
            raise errors.NotImplemented(f"An OrtValue holds a NumPy type in host memory: {error}") from None
        if not array.flags.c_contiguous:
            raise errors.InvalidArgument(f"An OrtValue needs a contiguous tensor, got the strides {array.strides}.")
        return cls(array)

    def numpy(self) -> Array:
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = np.asarray(data), self._array
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise errors.InvalidArgument(
                f"An OrtValue of {target.dtype} and shape {target.shape} cannot take {source.dtype} of {source.shape}."
            )
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def data_type(self) -> str:
        return type_string(self.element_type())

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()
