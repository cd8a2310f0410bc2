"""Opset conversion: upgrades a file's nodes to the form of opset 20, and downgrades them for writing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

import numpy as np

import onnx

from ..errors import ModelError, UnsupportedError
from ..graph import FLOAT, INT, Constant, as_edge
from ..graph.arrays import computed_type
from ..ops.operators import reductions
from .network import Call, Network

OLDEST = 7
DEFAULT = 17  # for writing: the first with LayerNormalization, and read by runtimes since 2022

_REDUCTIONS = tuple(name for name in reductions.NAMES if name != "ReduceSum")

# The opset in which attributes became inputs, and those inputs, which follow the first.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **dict.fromkeys(_REDUCTIONS, (18, ("axes",))),
}

# Values with which an attribute changes nothing, so that no operator need know it. None stands for any.
_NO_OP_VALUES: dict[str, dict[str, int | None]] = {
    "BatchNormalization": {"spatial": None, "training_mode": 0},  # the shapes of the statistics say the first
    "Cast": {"saturate": None, "round_mode": None},  # these concern only 8-bit floats
    "CastLike": {"saturate": None, "round_mode": None},
    "DequantizeLinear": {"block_size": 0, "output_dtype": None},  # every float is computed in float32
    "QuantizeLinear": {"block_size": 0, "precision": None, "saturate": None},
    "Range": {"stash_type": None},  # concerns only 16-bit floats
}

# The last opset in which an operator took more types or shapes. A file that may rely on that is saved with it.
_WIDENED = {
    "DequantizeLinear": 21,
    "GatherND": 29,
    "Gemm": 29,
    "Mod": 28,
    "QuantizeLinear": 21,
    "ReduceMax": 20,
    "ReduceMin": 20,
    "ScatterElements": 29,
    "ScatterND": 29,
}


class _Upgrade:
    def __init__(self, network: Network, opset: int) -> None:
        self.opset, self.names, self.stored = opset, network.names(), dict(network.stored)

    def convert(self, call: Call) -> Iterable[Call]:
        no_ops = _NO_OP_VALUES.get(call.op, {})
        attrs = {
            name: value for name, value in call.attrs.items() if name not in no_ops or no_ops[name] not in (None, value)
        }
        inputs = list(call.inputs)
        since, moved = _BECAME_INPUTS.get(call.op, (0, ()))
        if self.opset < since:
            attrs |= {"k": [attrs["k"]]} if "k" in attrs else {}  # TopK's input is a list of one
            inputs += [self._store(f"{call.name}/{name}", attrs.pop(name)) if name in attrs else "" for name in moved]
        while inputs and not inputs[-1]:
            inputs.pop()
        call = replace(call, inputs=tuple(inputs), attrs=attrs)
        return _RULES[call.op](self, call) if call.op in _RULES else [call]

    def _store(self, wish: str, value: object) -> str:
        name = self.names.fresh(wish)
        self.stored[name] = as_edge(value)
        return name

    def constant(self, call: Call) -> list[Call]:
        if len(call.attrs) != 1:
            raise ModelError(f"{call} must have exactly one value, got {list(call.attrs)}.")
        ((kind, value),) = call.attrs.items()
        types = {"value_float": FLOAT, "value_floats": FLOAT, "value_int": INT, "value_ints": INT}
        if kind != "value" and kind not in types:
            raise UnsupportedError(f"{call} has a {kind}, which is not supported.")
        self.stored[call.outputs[0]] = Constant(np.asarray(value, types.get(kind)))
        return []

    def identity(self, call: Call) -> list[Call]:
        """PyTorch stores equal tensors once and names the rest by Identity. They are separate weights all the same."""
        if call.inputs[0] not in self.stored:
            return [call]
        self.stored[call.outputs[0]] = self.stored[call.inputs[0]]
        return []

    def cast(self, call: Call) -> list[Call]:
        return [replace(call, attrs={**call.attrs, "to": computed_type(call.attrs["to"])})]

    def typed(self, call: Call) -> list[Call]:
        typed = {"dtype": computed_type(call.attrs["dtype"])} if "dtype" in call.attrs else {}
        return [replace(call, attrs={**call.attrs, **typed})]

    def _on_reshaped(self, call: Call, op: str, *operands: str, **attrs: object) -> list[Call]:
        """The call on its first input as `op` rearranges it, with the result in that input's shape."""
        shape, rows, result = (self.names.fresh(f"{call.name}/{part}") for part in ("shape", "rows", "result"))
        return [
            Call("Shape", shape, call.inputs[:1], (shape,)),
            Call(op, rows, (call.inputs[0], *operands), (rows,), attrs),
            replace(call, inputs=(rows, *call.inputs[1:]), outputs=(result,)),
            Call("Reshape", f"{call.name}/reshape", (result, shape), call.outputs, {"allowzero": 1}),
        ]

    def batch_norm(self, call: Call) -> list[Call]:
        """Before opset 14 further outputs mean training, and in 7 and 8 each pixel may have statistics of its own."""
        if self.opset < 14 and any(call.outputs[1:]):
            return [replace(call, attrs={**call.attrs, "training_mode": 1})]
        weights = [edge for name in call.inputs[1:] if isinstance(edge := self.stored.get(name), Constant)]
        if self.opset >= 9 or len(weights) < 4 or weights[0].ndim < 2:
            return [call]
        flat = [self._store(name, edge.array.ravel()) for name, edge in zip(call.inputs[1:], weights, strict=True)]
        return self._on_reshaped(replace(call, inputs=(call.inputs[0], *flat)), "Flatten", axis=1)

    def group_norm(self, call: Call) -> list[Call]:
        """Before opset 21 there is one scale and bias for each group."""
        if self.opset >= 21:
            return [call]
        attrs = dict(call.attrs)
        shape = self._store(f"{call.name}/groups", [0, attrs.pop("num_groups"), -1])
        return self._on_reshaped(replace(call, op="InstanceNormalization", attrs=attrs), "Reshape", shape)

    def grid_sample(self, call: Call) -> list[Call]:
        """Before opset 20 the modes are bilinear and bicubic."""
        return [replace(call, attrs={**call.attrs, "mode": call.attrs.get("mode", "linear").removeprefix("bi")})]

    def standardize(self, call: Call) -> list[Call]:
        """ONNX's checker fails on its own function for this operator unless the default axes are written out."""
        return [call] if self.opset < 9 else [replace(call, attrs={"axes": [0, 2, 3], **call.attrs})]

    def roi_align(self, call: Call) -> list[Call]:
        older = {"coordinate_transformation_mode": "output_half_pixel"} if self.opset < 16 else {}
        return [replace(call, attrs={**call.attrs, **older})]

    def resize(self, call: Call) -> list[Call]:
        """Before opset 11, and in Upsample, the nearest pixel is the one below when enlarging, else the one above."""
        coordinates = "coordinate_transformation_mode"
        if (call.attrs.get(coordinates), call.attrs.get("nearest_mode")) == ("tf_half_pixel_for_nn", "floor"):
            return [replace(call, attrs={**call.attrs, coordinates: "half_pixel", "nearest_mode": "round_prefer_ceil"})]
        if self.opset >= 11 and call.op == "Resize":
            return [call]
        x, scales = call.inputs
        attrs = {"mode": call.attrs.get("mode", "nearest").removeprefix("bi"), coordinates: "asymmetric"}
        new = replace(call, op="Resize", inputs=(x, "", scales), attrs={**attrs, "nearest_mode": "floor"})
        known = self.stored.get(scales)
        if (
            call.op == "Upsample"
            or attrs["mode"] != "nearest"
            or (isinstance(known, Constant) and known.array.min(initial=1) >= 1)
        ):
            return [new]
        one = self._store(f"{call.name}/one", 1.0)
        down, up, smaller = (self.names.fresh(f"{call.name}/{part}") for part in ("down", "up", "smaller"))
        return [
            Call("Min", down, (scales, one), (down,)),
            Call("Max", up, (scales, one), (up,)),
            Call("Resize", smaller, (x, "", down), (smaller,), {**attrs, "nearest_mode": "ceil"}),
            replace(new, inputs=(smaller, "", up)),
        ]

    def softmax(self, call: Call) -> list[Call]:
        """Before opset 13 it works on all axes from `axis` on, as one."""
        axis = call.attrs.get("axis", 1)
        if self.opset >= 13 or axis == -1:
            return [call]
        return self._on_reshaped(replace(call, attrs={"axis": 1}), "Flatten", axis=axis)

    def split(self, call: Call) -> list[Call]:
        """Before opset 18 only the outputs tell how many equal parts there are."""
        if len(call.inputs) > 1 or "num_outputs" in call.attrs:
            return [call]
        return [replace(call, attrs={**call.attrs, "num_outputs": len(call.outputs)})]


_RULES: dict[str, Callable[[_Upgrade, Call], list[Call]]] = {
    "BatchNormalization": _Upgrade.batch_norm,
    "Cast": _Upgrade.cast,
    "Constant": _Upgrade.constant,
    "GridSample": _Upgrade.grid_sample,
    "GroupNormalization": _Upgrade.group_norm,
    "Hardmax": _Upgrade.softmax,
    "Identity": _Upgrade.identity,
    "LogSoftmax": _Upgrade.softmax,
    "MeanVarianceNormalization": _Upgrade.standardize,
    "Resize": _Upgrade.resize,
    "RoiAlign": _Upgrade.roi_align,
    "Scatter": lambda upgrade, call: [replace(call, op="ScatterElements")],
    "Softmax": _Upgrade.softmax,
    "Split": _Upgrade.split,
    "Upsample": _Upgrade.resize,
    **dict.fromkeys(("EyeLike", "SequenceEmpty"), _Upgrade.typed),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), _Upgrade.typed),
}


def is_unchanged(node: onnx.NodeProto, opset: int) -> bool:
    """Whether a node of an opset before the oldest means the same in that one."""
    return onnx.defs.has(node.op_type, OLDEST) and onnx.defs.get_schema(node.op_type, OLDEST).since_version <= opset


def upgrade(network: Network, opset: int) -> Network:
    """The network of a file in the form of opset 20, with its Constant nodes among the stored tensors."""
    state = _Upgrade(network, opset)
    calls = tuple(new for call in network.calls for new in state.convert(call))
    relied_on = [since for call in calls if (since := _WIDENED.get(call.op, 0)) <= opset]
    return replace(network, calls=calls, stored=state.stored, least_opset=max(relied_on, default=0))


def _pool_needs(call: Call, network: Network) -> int:
    kernel = call.attrs["kernel_shape"]
    strides, dilations = (call.attrs.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    ends = (call.attrs.get("pads") or [0] * 2 * len(kernel))[len(kernel) :]
    axes = zip(kernel, strides, dilations, ends, strict=False)
    if call.attrs.get("ceil_mode") and any(end + stride > (taps - 1) * gap + 1 for taps, stride, gap, end in axes):
        return 22  # older shape inference counts a window that starts in the end padding
    return DEFAULT


def _reduction_needs(call: Call, network: Network) -> int:
    fixed = all(isinstance(network.stored.get(name), Constant) for name in call.inputs[1:])
    return DEFAULT if fixed and not call.attrs.get("noop_with_empty_axes") else 18


def _scatter_needs(call: Call, network: Network) -> int:
    return {"max": 18, "min": 18, "mean": 29}.get(call.attrs.get("reduction", ""), DEFAULT)


def _quantization_needs(call: Call, network: Network) -> int:
    stored = (network.stored[name] for name in call.inputs if name in network.stored)
    return 21 if any(edge.dtype in (np.int16, np.uint16) for edge in stored) else DEFAULT


# The lowest opset that can express a call, where the names of its operator and attributes do not show it.
_NEEDS: dict[str, Callable[[Call, Network], int]] = {
    "AveragePool": _pool_needs,
    "GridSample": lambda call, network: 20,
    "GroupNormalization": lambda call, network: 21,
    "MaxPool": _pool_needs,
    "Pad": lambda call, network: 19 if call.attrs.get("mode") == "wrap" else 18 if len(call.inputs) > 3 else DEFAULT,
    "Resize": lambda call, network: 19 if "half_pixel_symmetric" in call.attrs.values() else DEFAULT,
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantization_needs),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter_needs),
    **dict.fromkeys(_REDUCTIONS, _reduction_needs),
}


@cache
def _first_opset(op: str, attributes: frozenset[str]) -> int:
    """From the default one on, the first that has this operator with these attributes."""
    opsets = range(DEFAULT, onnx.defs.onnx_opset_version() + 1)
    having = (each for each in opsets if onnx.defs.has(op, each))
    return next((each for each in having if attributes <= onnx.defs.get_schema(op, each).attributes.keys()), DEFAULT)


def _needs(call: Call, network: Network) -> int:
    special = _NEEDS[call.op](call, network) if call.op in _NEEDS else DEFAULT
    return max(special, _first_opset(call.op, frozenset(call.attrs) - {"noop_with_empty_axes", "outputs"}))


def downgrade(network: Network) -> tuple[Network, int]:
    """The network in the form of the default opset, or of the lowest later one that has all it needs."""
    opset = max(DEFAULT, network.least_opset, *(_needs(call, network) for call in network.calls))

    def convert(call: Call) -> Call:
        call = replace(call, attrs={name: value for name, value in call.attrs.items() if name != "outputs"})
        since, moved = _BECAME_INPUTS.get(call.op, (0, ()))
        if opset >= since:
            return call
        attrs = {name: value for name, value in call.attrs.items() if name != "noop_with_empty_axes"}
        for name, operand in zip(moved, map(network.stored.get, call.inputs[1:]), strict=False):
            if isinstance(operand, Constant) and operand.array.size:
                attrs[name] = operand.array.ravel().tolist()
        return replace(call, inputs=call.inputs[:1], attrs=attrs)

    return replace(network, calls=tuple(map(convert, network.calls))).up_to(network.outputs), opset
