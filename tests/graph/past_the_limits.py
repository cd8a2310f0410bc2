"""Tries models that are past a limit, under caps on memory and time, and prints the errors."""

import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

import anyconv as ac
import onnx
from anyconv.graph import Constant
from onnx import helper
from onnx_oracle import build, node

MEMORY_BYTES, CPU_SECONDS = 7 << 30, 60  # of addresses, which include the 4 GB that constants may have


class Function(ac.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def run(model, shape=(1,)):
    return lambda: ac.Session(model() if callable(model) else model).run(np.broadcast_to(np.float32(0), shape))


def traced(function, shape=(1,)):
    return run(lambda: Function(function), shape)


def loaded(op, inputs, shape=(1, 1, 4, 4), attrs=None, opset=20, **stored):
    return run(build([node(op, inputs, **attrs or {})], {"x": None}, stored=stored, opset=opset), shape)


def repeated(step, start, count):
    for _ in range(count):
        start = step(start)
    return start


def counted_size(_, x):
    return x * sum([1] * 10_000, x.shape[0])


def doubled_size(_, x):
    return x * repeated(lambda size: size + size - size, x.shape[0], 100)


def many_nodes():
    one = onnx.ModelProto(graph=onnx.GraphProto(node=[node("Neg", "x")])).SerializeToString()
    return build([], {"x": (1,)}).SerializeToString() + one * 200_001  # protobuf joins the lists


def functions(count, calls, last, prefix="", order=1):
    """Each calls the next so many times. The graph calls them all, in `order`."""
    bodies = [[node(f"F{i + 1}", "a", "b", domain="local", name=prefix)] * calls for i in range(count)]
    model = build([node(f"F{i}", "x", f"y{i}", domain="local") for i in range(count)[::order]], {"x": (1,)})
    for index, body in enumerate([*bodies, [last]]):
        model.functions.append(helper.make_function("local", f"F{index}", ["a"], ["b"], body, model.opset_import))
    return model


def nested_ifs(depth):
    model = build([node("Neg", "x")], {"x": (1,)})
    inner = model.graph
    for _ in range(depth):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
        inner.name = "branch"
    return model


def chained_ifs(count):
    """Only the first branch of each needs the one before, so they are as good as nested."""

    def branch(name):
        return helper.make_graph([], "branch", [], [onnx.ValueInfoProto(name=name)])

    nodes = [node("If", "c", f"t{i + 1}", then_branch=branch(f"t{i}"), else_branch=branch("t0")) for i in range(count)]
    return build(nodes, {"t0": (1,)}, f"t{count}", {"c": True})


def external(folder):
    model = build([node("Neg", "x")], {"x": (1,)})
    for index in range(10_000):
        tensor = model.graph.initializer.add(name=f"w{index}", dims=[2**28], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value="weights")
    with (folder / "weights").open("wb") as file:
        file.truncate(2**30)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def cases(folder):
    """By the limit that the error must name."""
    negation, wide = node("Neg", "a", "b"), 2**24
    megabyte = node("Constant", "", "b", value=onnx.numpy_helper.from_array(np.zeros(2**18, np.float32)))
    one = np.ones((1, 1, 1, 1), np.float32)
    return {
        "nodes": [
            run(many_nodes),
            run(functions(50, 2, negation)),
            traced(lambda _, x: repeated(lambda y: -y, x, 10**9)),
            loaded("LRN", "x", (1, 10**6), {"size": 10**6}),
            loaded("GridSample", "x grid", (1,) * 22, grid=np.zeros((1,) * 21 + (20,), np.float32)),
        ],
        "layers": [run(lambda: repeated(lambda inner: ac.Sequential(inner, inner), ac.layers.ReLU(), 50))],
        "nested layers": [
            run(lambda: repeated(ac.Sequential, ac.layers.ReLU(), 5000)),
            traced(lambda self, x: self(x)),
        ],
        "nested functions": [run(functions(100, 1, negation)), run(functions(100, 1, negation, order=-1))],
        "nested subgraphs": [run(nested_ifs(2000)), run(chained_ifs(2000))],
        "inlined bytes": [run(functions(12, 2, megabyte)), run(functions(12, 2, negation, "n" * 10**5))],
        "a size's terms": [lambda: ac.save(Function(doubled_size), folder / "m.onnx", input_shapes=[("n",)])],
        "a size's steps": [lambda: ac.save(Function(counted_size), folder / "m.onnx", input_shapes=[("n",)])],
        "a tensor's axes": [
            loaded("Gather", "w i", w=np.zeros((1,) * 20), i=np.zeros((1,) * 20, int)),
            loaded("Reshape", "x s", (1,), s=[1] * 10**5),
            loaded("Unsqueeze", "x axes", axes=range(29)),
            traced(lambda _, x: repeated(lambda y: y[None], x, 100)),
            traced(lambda _, x: ac.ops.cat([x, x]).reshape([2] + [1] * 32)),
        ],
        "a tensor": [
            loaded("Expand", "x s", (1,), s=[2**62, 2**62]),
            loaded("Tile", "x s", (4,), s=[2**47]),
            loaded("Pad", "x pads", (4,), pads=[2**63 - 1] * 2),
            loaded("Conv", "x w", attrs={"pads": [wide] * 4}, w=one),
            loaded("ConvTranspose", "x w", attrs={"strides": [wide] * 2}, w=one),
        ],
        "a table": [
            loaded("Resize", "x - - s", (2 * wide,), {"mode": "cubic", "antialias": 1}, s=[1]),
            loaded("Pad", "x pads", (4,), {"mode": "reflect"}, pads=[0, 2**40]),
        ],
        "a constant's bytes": [
            loaded("ConstantOfShape", "s", s=[2**20, 2**20]),
            loaded("Range", "zero end one", zero=0, end=2**40, one=1),
            loaded("Trilu", "x", (2**20, 2**20)),
        ],
        "all constants' bytes": [traced(lambda _, x: [Constant(np.empty(2**27, np.float32)) for _ in range(1000)])],
        "external data": [run(lambda: external(folder))],
    }


def refusal(case):
    try:
        case()
    except ac.Error as error:
        return str(error)
    return "It ran."


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    with tempfile.TemporaryDirectory() as name:
        json.dump({limit: list(map(refusal, each)) for limit, each in cases(Path(name)).items()}, sys.stdout)
