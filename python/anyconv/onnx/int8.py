"""int8 weights and int32 biases: how `ac.save` writes a FakeQuantize, and how `ac.load` gets it back.

In memory, a weight of `ac.quantize` is a float master weight that FakeQuantize rounds, so that it can train. In a file
it is an integer initializer of the same name and its DequantizeLinear. The record still lists it among the float
tensors, which tells it from the integer weights of other tools.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..errors import ShapeError
from ..graph import FLOAT, Array, Constant, Edge, Tape
from ..ops.operators.casts import converted
from ..ops.operators.quantization import dequantize, whole_steps
from .network import Call, Network

_TYPES = (np.dtype(np.int8), np.dtype(np.int32))


def in_integers(network: Network, arrays: Mapping[str, Array]) -> tuple[Network, dict[str, Array]]:
    """The network with DequantizeLinear for each FakeQuantize, and the initializers to write in place of `arrays`."""
    names, calls = network.names(), []
    reads = Counter(name for call in network.calls if call.op != "FakeQuantize" for name in call.inputs)
    reads.update(port.name for port in network.outputs)
    integers: dict[str, Array] = {}
    operands: dict[str, tuple[str, ...]] = {}  # by weight, which has one scale however often it is read
    for call in network.calls:
        if call.op == "FakeQuantize":
            (weight, scale), dtype = call.inputs, call.attrs["dtype"]
            if weight not in operands:
                name = names.fresh(weight) if reads[weight] else weight
                with Tape().active():
                    steps = whole_steps(Constant(arrays[weight]), Constant(arrays[scale]), **call.attrs)
                assert isinstance(steps, Constant)
                integers[name], operands[weight] = steps.array.astype(dtype), (name, scale)
                if dtype == np.int8:  # without a zero point, some runtimes leave the layer in float
                    zero = names.fresh(f"{weight}/zero")
                    integers[zero], operands[weight] = np.zeros(arrays[scale].shape, dtype), (name, scale, zero)
            call = replace(call, op="DequantizeLinear", inputs=operands[weight], attrs={"axis": call.attrs["axis"]})
        calls.append(call)
    stored = {**network.stored, **{name: Constant(array) for name, array in integers.items()}}
    return replace(network, calls=tuple(calls), stored=stored), {**arrays, **integers}


def master_weights(network: Network, recorded: Container[str]) -> dict[str, Edge]:
    """The float values of the recorded tensors that `in_integers` wrote, unless another tool has changed them."""
    readers: dict[str, list[Call]] = defaultdict(list)
    for call in network.calls:
        for name in filter(recorded.__contains__, call.inputs):
            readers[name].append(call)
    masters = {}
    for name, (first, *others) in readers.items():
        are_alike = all((call.op, call.inputs, call.attrs) == (first.op, first.inputs, first.attrs) for call in others)
        if _is_symmetric(first, name, network.stored) and are_alike:
            with Tape().active(), suppress(ShapeError):
                steps, scale, *_ = (network.stored[each] for each in first.inputs)
                masters[name] = dequantize(converted(steps, FLOAT), scale, **first.attrs)
    return masters


def _is_symmetric(call: Call, weight: str, stored: Mapping[str, Edge]) -> bool:
    arrays = [edge.array for name in call.inputs if isinstance(edge := stored.get(name), Constant)]
    if call.op != "DequantizeLinear" or call.inputs[0] != weight or len(arrays) < len(call.inputs):
        return False
    steps, scale, *zeros = arrays
    is_plain = call.attrs.keys() == {"axis"} and not any(zero.any() for zero in zeros)
    return is_plain and steps.dtype in _TYPES and scale.dtype == FLOAT and bool((scale > 0).all())


def with_master_weights(network: Network, masters: Mapping[str, Edge]) -> Network:
    def restored(call: Call) -> Call:
        if call.op != "DequantizeLinear" or call.inputs[0] not in masters:
            return call
        attrs = {**call.attrs, "dtype": network.stored[call.inputs[0]].dtype}
        return replace(call, op="FakeQuantize", inputs=call.inputs[:2], attrs=attrs)

    calls = tuple(map(restored, network.calls))
    return replace(network, calls=calls, stored={**network.stored, **masters}).up_to(network.outputs)
