"""ONNX's standard backend interface, for its test runner and for tools that are written against it.

    import anyconv.onnx_backend as backend
    outputs = backend.prepare(model, "CPU").run([x])

The module itself serves as the backend, and so does its class `Backend`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx.backend import base

import onnx
from onnx import helper

from .errors import DeviceError, UnsupportedError
from .hardware import resolve
from .onnx import load
from .onnx.importer.support import require_supported
from .session import Session

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _device_name(device: str) -> str:
    """ONNX knows "CPU" and "CUDA", which stands for any GPU here. anyconv's own names serve too."""
    return device.lower().replace("cuda", "gpu")


class _Prepared(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs = base.namedtupledict("Outputs", session.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of arrays, a dict of them, or one array. The outputs can be indexed by position or by name."""
        results = self._session.run(*(inputs if isinstance(inputs, (list, tuple)) else [inputs]))
        return self._outputs(*(results if isinstance(results, tuple) else [results]))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device exists and the model has only supported operators and types."""
        try:
            require_supported(load(model)._network, in_branches=True)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """`backend`, `precision` and `threads` are as for a Session. ONNX's runner passes others, which are ignored."""
        options = {name: kwargs[name] for name in ("backend", "precision", "threads") if name in kwargs}
        return _Prepared(Session(model, _device_name(device), **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs the node as a model of the newest opset, or of `opset_version`."""
        names: Sequence[str] = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(given[name]) for name in names}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, ports, results), opset_imports=[opset])
        return cls.run_model(onnx.shape_inference.infer_shapes(model), arrays, device, **kwargs)  # for the types

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            resolve(_device_name(device))
        except DeviceError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
