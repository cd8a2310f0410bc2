import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import anyconv as ac
from torch_oracle import normal


def convnet():
    return ac.Sequential(ac.layers.Conv2d(3, 8, 3), ac.layers.ReLU(), ac.layers.Flatten(), ac.layers.Linear(8 * 4, 2))


X = np.random.default_rng(0).integers(0, 200, (2, 3, 4, 4)).astype(np.float32)


class TwoWays(ac.Layer):
    def forward(self, left, right):
        return left + right, left - right, left


def test_a_traced_model_names_its_outputs_before_its_first_call():
    class TwoHeads(ac.Layer):
        def __init__(self):
            super().__init__()
            self.body = ac.models.lenet5()
            self.heads = ac.layers.ModuleList(ac.layers.Linear(10, count) for count in (2, 3))

        def forward(self, x):
            return [head(self.body(x)) for head in self.heads]

    assert ac.Session(TwoHeads()).output_names == ("output_0", "output_1")
    assert ac.Session(TwoWays()).output_names == ("output_0", "output_1", "output_2")
    assert ac.Session(ac.models.lenet5()).output_names == ("output",)


def test_outputs_are_named_whatever_shapes_the_layers_take_and_as_inference_has_them():
    class Odd(ac.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.head = ac.layers.Conv2d(1, 2, 3), ac.layers.Linear(2 * 30 * 98 + 7, 3)
            self.side, self.count = ac.layers.Linear(5, 7), 2

        def forward(self, line, facts):
            scores = self.head(ac.ops.cat([self.conv(line).flatten(1), self.side(facts)], 1))
            return [scores] * (self.count + self.training)

    model = Odd()
    session = ac.Session(model)
    assert session.output_names == ("output_0", "output_1")
    session.gradients((np.ones((1, 1, 32, 100)), np.ones((1, 5))), loss=lambda outputs, _: outputs[2].sum())
    assert session.output_names == ("output_0", "output_1")
    model.count = 1
    assert session.output_names == ("output",)


def test_integers_become_float32_only_where_the_model_needs_that():
    class Both(ac.Layer):
        def forward(self, ids, pixels):
            return ids + 1, ac.ops.linear(pixels, np.full((1, 2), 0.5))

    ids, mean = ac.Session(Both()).run([2**40], [[1, 2]])
    assert (ids.tolist(), mean.tolist()) == ([2**40 + 1], [[1.5]])


def test_a_function_of_pytorchs_that_is_left_in_a_forward_is_named():
    class Ported(ac.Layer):
        def forward(self, x):
            return torch.nn.functional.relu(x)

    with pytest.raises(ac.ModelError, match="Ported passes an Edge to PyTorch's relu"):
        ac.Session(Ported()).run(X)


def test_inputs_go_by_position_or_by_the_names_of_forwards_arguments():
    session = ac.Session(TwoWays(), name="pair")
    assert (session.name, session.input_names, session.input_shapes) == ("pair", ("left", "right"), (None, None))
    np.testing.assert_array_equal(session.run([5.0], [2.0]), [[7], [3], [5]])
    np.testing.assert_array_equal(session.run({"right": [5.0], "left": [2.0]}), [[7], [-3], [2]])
    assert session.output_names == ("output_0", "output_1", "output_2")
    for wrong in [([1.0],), ([1.0],) * 3, ({"left": [1.0], "other": [1.0]},)]:
        with pytest.raises(ac.ShapeError, match=r"TwoWays takes the inputs \['left', 'right'\]"):
            session.run(*wrong)


def test_outputs_belong_to_the_caller(place):
    session, left = place.session(TwoWays()), np.ones(4, np.float32)
    outputs = session.run(left, left)
    session.run(left * 3, left)
    left[...] = 9
    np.testing.assert_array_equal(outputs, [[2] * 4, [0] * 4, [1] * 4])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :, :2], 'Conv2d "0" got a 2x4 image, too small'),
        (normal(1, 3, 5, 5), 'Linear "3" expects 32 input features'),
        (np.ones((1, 3, 5, 5), np.int32), 'Linear "3" expects 32 input features'),
        (X.astype(complex), "real numbers"),
        (None, "real numbers, got NoneType"),
        ("cat.png", "real numbers"),
        ([[1, 2], [3]], "not an array of numbers"),
    ],
)
def test_a_wrong_input_names_the_layer_and_the_cause(x, message):
    with pytest.raises(ac.ShapeError, match=message):
        ac.Session(convnet()).run(x)


def test_profile_adds_times_and_operations_to_the_rows_of_explain(place, tmp_path):
    session = place.session(convnet())
    explained, profile = session.explain(X), session.profile(X)
    assert [(row.layer, row.op) for row in profile] == [(row.layer, row.op) for row in explained]
    (conv,) = (row for row in profile if row.op == "conv")
    assert conv.flops == 2 * (2 * 8 * 2 * 2) * 27
    assert 0 < conv.seconds < 1
    header, *lines = str(explained).splitlines()
    assert all(
        line[header.index("backend") :].startswith(str(row.backend)) for line, row in zip(lines, explained, strict=True)
    )
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events] == [row.seconds * 1e6 for row in profile]


def test_importing_loads_none_of_the_heavy_dependencies():
    heavy = {"onnx", "pyopencl", "tqdm", "safetensors"}
    code = f"import sys; from anyconv import *; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_call_like_the_last_is_still_checked_for_what_differs():
    session, x = ac.Session(ac.layers.ReLU()), np.array([[-1, 2]], np.float32)
    np.testing.assert_array_equal(session.run(x), [[0, 2]])
    np.testing.assert_array_equal(session.run(x[:, ::-1]), [[2, 0]])
    np.testing.assert_array_equal(session.run(x.astype(">f8")), [[0, 2]])
    with pytest.raises(ac.ShapeError, match="real numbers"):
        session.run(x.astype(complex))
    with pytest.raises(ac.ShapeError, match="2 arrays"):
        session.run(x, x)


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__array__",), ("__array_interface__",)])
def test_any_array_that_speaks_dlpack_or_the_array_protocol_is_an_input(protocol):
    x = np.array([[-1.0, 2.0], [3.0, -4.0]]).T
    foreign = SimpleNamespace(**{name: getattr(x, name) for name in protocol})
    np.testing.assert_array_equal(ac.Session(ac.layers.ReLU()).run(foreign), [[0, 3], [2, 0]])
