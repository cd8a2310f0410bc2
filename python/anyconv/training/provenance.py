"""Provenance: the preprocessing and the class names of the training data, as recorded in a model's metadata."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ..data.dataset import Dataset
from ..data.preprocessing import Preprocessing
from ..errors import ModelError
from ..graph import is_trainable
from ..layers import Dropout, Flatten, Identity, LogSoftmax, Sequential, Sigmoid, Softmax
from ..layers.base.layer import Layer
from ..layers.base.metadata import CLASSES_KEY, PREPROCESSING_KEY, RECORD_KEYS, note_training, record_in, revision
from .optimizer import Optimizer

_ONNX_PIXEL_KEYS = ("image.nominalpixelrange", "image.bitmappixelformat")  # whose case does not count
_KEEPING_CLASSES = (Dropout, Flatten, Identity, LogSoftmax, Sigmoid, Softmax)


def carried_metadata(model: Layer) -> dict[str, str]:
    """The model's own, and what a Sequential keeps of its first layer's record, as when it only adds a Softmax."""
    if record_in(model.metadata) or not isinstance(model, Sequential) or type(model).forward is not Sequential.forward:
        return model.metadata
    layers = list(model)
    keeps_classes = all(isinstance(layer, _KEEPING_CLASSES) for layer in layers[1:])
    keys = RECORD_KEYS if keeps_classes else (PREPROCESSING_KEY,)
    inner = carried_metadata(layers[0]) if layers else {}
    return {key: inner[key] for key in keys if key in inner} | model.metadata


def recorded_classes(model: Layer) -> list[str] | None:
    if (text := carried_metadata(model).get(CLASSES_KEY)) is None:
        return None
    try:
        names = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        names = None
    if not isinstance(names, list):
        raise ModelError(f'The metadata "{CLASSES_KEY}" of {model.layer_type} is not a JSON list. Mend or delete it.')
    return list(map(str, names))


def as_metadata(preprocessing: Preprocessing, classes: Sequence[str] | None) -> dict[str, str]:
    record = {PREPROCESSING_KEY: preprocessing.as_json()}
    return record if classes is None else {**record, CLASSES_KEY: json.dumps(list(classes))}


class Recorder:
    """Replaces the records that training outdates, as soon as a step is applied and no sooner."""

    def __init__(self, model: Layer, data: Any = None) -> None:
        self._model, self._record = model, dict[str, str]()
        if isinstance(data, Dataset):
            self._record = as_metadata(Preprocessing.of(data), getattr(data, "classes", None))
            if data._transform is not None:  # nothing tells what that does
                del self._record[PREPROCESSING_KEY]
        self._noted: object = None  # the search for records would slow every tiny step

    def after_step(self, optimizer: Optimizer, steps_before: int) -> None:
        """Call it however the step ended: Ctrl-C may come after it was applied."""
        model, steps = self._model, optimizer._steps
        if steps.total <= steps_before or self._noted == self._moment():
            return
        if steps.check is not None and steps.check.fault():
            return
        note_training(model, filter(is_trainable, model._parameters().values()), self._record)
        if self._record:
            for key in [key for key in model.metadata if str(key).lower() in _ONNX_PIXEL_KEYS]:
                del model.metadata[key]
        self._noted = self._moment()

    def _moment(self) -> object:
        return revision(), self._model._traces.structure(self._model)
