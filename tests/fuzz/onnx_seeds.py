"""Sound models to start from, each with its inputs by name: ONNX's own node tests, and some that those lack."""

import pkgutil
import warnings
from collections import defaultdict
from functools import cache
from importlib import import_module

import numpy as np
from onnx.backend.test.case import node as node_tests

import anyconv.ops.operators  # noqa: F401 (fills OPERATORS)
import onnx
from anyconv.graph import OPERATORS
from fuzz.mutators import pick
from onnx_oracle import build, node, normal
from random_graphs import random_graph

_SLOW_TO_MAKE = {"lppool": "LpPool", "maxpool": "MaxPool"}  # their modules take seconds; `_own` has these operators
_BY_THE_READER = {"Constant", "If", "Scatter", "Upsample"}
_MOST_ELEMENTS = 4000


def _own():
    image, volume = normal(1, 4, 7, 6), normal(1, 2, 4, 5, 3)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    stored = {"w": normal(4, 2, 3, 2), "cube": normal(2, 2, 2, 2, 2), "b": normal(4), "matrix": normal(168, 3)}
    stored |= {"scale": np.float32(0.1), "zero": np.uint8(9), "bytes": np.ones((168, 2), np.uint8), "row": [1, -1]}
    quantised = [node("QuantizeLinear", "x scale zero", "q"), node("Flatten", "q", "flat")]

    def microsoft(op, inputs, **attrs):
        return [*quantised, node(op, inputs.replace("Q", "scale zero"), domain="com.microsoft", **attrs)]

    graphs = [
        *([node(op, "x", **window)] for op in ("AveragePool", "LpPool", "MaxPool")),
        [node("MaxPool", "x", "p i", **window), node("MaxUnpool", "p i", **window)],
        [node("Conv", "x w b", "c", group=2, **window), node("BatchNormalization", "c b b b b")],
        [node("ConvTranspose", "x w b", group=2, **window)],
        [node("Reshape", "x row", "r"), node("MatMul", "r matrix", "m"), node("Dropout", "m")],
        microsoft("QLinearAdd", "q Q q Q Q"),
        microsoft("QLinearConcat", "Q q Q q Q", axis=1),
        microsoft("QLinearSoftmax", "q Q Q", opset=13),
        microsoft("QLinearAveragePool", "q Q Q", **window),
        microsoft("QGemm", "flat Q bytes Q - Q"),
        microsoft("QLinearGlobalAveragePool", "q Q Q", channels_last=1),
        microsoft("NhwcMaxPool", "q", **window),
        microsoft("FusedConv", "x w b", group=2, activation="Clip", activation_params=[0.0, 6.0], **window),
        microsoft("FusedMatMul", "x x", transA=1, transBatchA=1, transBatchB=1, alpha=0.5),
        [node("Squeeze", "x", "t"), *microsoft("MultiHeadAttention", "t t t", num_heads=2)],
        [node("Crop", "x", "c", border=[1, 0, 0, 1], scale=[3, 2]), node("ImageScaler", "c", bias=[1.0] * 4)],
        [
            node("SplitToSequence", "x", "s", axis=2),
            node("SequenceErase", "s", "t"),
            node("ConcatFromSequence", "t", axis=1),
        ],
    ]
    cubes = [[node(op, "x", kernel_shape=[2, 2, 2])] for op in ("AveragePool", "LpPool", "MaxPool")]
    cubes += [[node(op, "x cube")] for op in ("Conv", "ConvTranspose")]
    for nodes, x in [*((each, image) for each in graphs), *((each, volume) for each in cubes)]:
        used = {name: array for name, array in stored.items() if any(name in each.input for each in nodes)}
        yield nodes[-1].op_type, (build(nodes, {"x": x.shape}, stored=used, opset=19), {"x": x})


def _is_usable(case):
    (first, *others), (inputs, _) = case.model.graph.node, case.data_sets[0]
    op = first.op_type
    if others or first.domain or "expanded" in case.name or op in _SLOW_TO_MAKE.values():
        return False
    schema = onnx.defs.get_schema(op)
    is_known = op in OPERATORS or op in _BY_THE_READER or schema.has_function or schema.has_context_dependent_function
    arrays = [each for each in inputs if isinstance(each, (np.ndarray, np.generic)) and each.dtype.isbuiltin == 1]
    return (
        is_known
        and len(arrays) == len(inputs)
        and all(a.dtype.kind in "biuf" and a.size <= _MOST_ELEMENTS for a in arrays)
    )


@cache
def by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name not in _SLOW_TO_MAKE:
                import_module(f"{node_tests.__name__}.{module.name}")
    seeds = defaultdict(list)
    for case in sorted(filter(_is_usable, node_tests._NodeTestCases), key=lambda case: case.name):
        names = [port.name for port in case.model.graph.input]
        seeds[case.model.graph.node[0].op_type].append(
            (case.model, dict(zip(names, map(np.asarray, case.data_sets[0][0]), strict=True)))
        )
    for op, seed in _own():
        seeds[op].append(seed)
    return dict(seeds)


def of_one_operator(rng):
    """Operators with many attributes have many seeds, and so come up more often, though not in proportion."""
    seeds = list(by_operator().values())
    weights = np.sqrt([len(each) for each in seeds])
    model, inputs = pick(rng, seeds[rng.choice(len(seeds), p=weights / weights.sum())])
    return onnx.ModelProto.FromString(model.SerializeToString()), dict(inputs)


def of_many_operators(rng):
    model, arrays = random_graph(int(rng.integers(2**31)), int(rng.integers(2, 7)))
    return model, dict(zip((port.name for port in model.graph.input), arrays, strict=True))
