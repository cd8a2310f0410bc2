"""A file as ONNX Runtime reads it. Unlike `ac.load`, it keeps `training_mode` and lets runs override initializers."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import onnx

from ..errors import Error
from ..onnx import OnnxModel
from ..onnx.importer.reader import parse, read
from ..system.files import PathLike
from . import errors
from .float64 import require_no_float64
from .metadata import metadata_of, ports_of
from .options import SessionOptions


class ModelFile:
    """It keeps the protobuf only if a run may override an initializer."""

    def __init__(self, source: PathLike | bytes, options: SessionOptions) -> None:
        try:
            proto, self._path = parse(source)
        except Error as error:
            raise errors.translated(error, errors.InvalidProtobuf) from error
        for value in proto.graph.input:
            if value.type.HasField("tensor_type") and not value.type.tensor_type.shape.dim:
                value.type.tensor_type.ClearField("shape")  # ONNX Runtime takes any shape for a declared scalar
        self._model = _load(proto, self._path)
        require_no_float64(proto)
        self.metadata, self.ports = metadata_of(proto), ports_of(proto, options)
        self._proto = proto if self.ports.overridable else onnx.ModelProto()

    def model(self, overridden: Collection[str] = ()) -> OnnxModel:
        """With these initializers as further inputs."""
        if not overridden:
            return self._model
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        initializers = proto.graph.initializer
        for index in reversed(range(len(initializers))):
            if initializers[index].name in overridden:
                del initializers[index]
        return _load(proto, self._path)


def _load(proto: onnx.ModelProto, path: Path | None) -> OnnxModel:
    try:
        model = OnnxModel(*read(proto, path, keep_modes=True))
        model._require_supported()
        return model
    except Error as error:
        raise errors.translated(error, errors.InvalidGraph) from error
