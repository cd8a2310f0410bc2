"""Functions, and If."""

import numpy as np
import pytest

import anyconv as ac
import onnx
from anyconv.runtime.tail import Tail
from onnx import helper
from onnx_oracle import assert_close, build, choice, node, normal, one_by_one, runtime, saved, shaped, typed


def by_height():
    """Each branch would fail at the other's sizes."""
    inner = choice("tall", [node("MaxPool", "h", "t", kernel_shape=[5000, 1])], [node("Neg", "h", "t")], "inner")
    nodes = [
        node("Relu", "x", "r"),
        node("Shape", "r", "height", start=2, end=3),
        node("Equal", "height one", "flat"),
        node("Greater", "height limit", "tall"),
        choice(
            "flat",
            [node("Squeeze", "r two", "h"), node("Unsqueeze", "h two", "out")],
            [node("Conv", "r w", "h"), inner],
        ),
    ]
    stored = {"one": [1], "two": [2], "limit": [5000], "w": normal(2, 2, 2, 1)}
    return shaped(build(nodes, {"x": ("n", 2, "h", 3)}, stored=stored), y=("n", 2, None, 3))


HEIGHTS = (1, 4, 5002)


def test_an_if_on_a_shape_folds_away():
    session, run = ac.Session(by_height()), runtime(by_height())
    for x in (normal(2, 2, height, 3) for height in HEIGHTS):
        assert_close(session.run(x), run(x))
        assert all(row.backend is not None for row in session.explain(x))


def test_weights_in_a_branch_train():
    _, gradients = ac.Session(by_height()).gradients(np.ones((1, 2, 2, 3)), loss=lambda y, _: y.sum())
    assert_close(gradients["w"], np.full((2, 2, 2, 1), -3, np.float32))  # minus the sum of three products with 1


@pytest.mark.parametrize("is_inside", [False, True])
def test_both_branches_are_saved(is_inside, tmp_path):
    model = ac.Sequential(ac.load(by_height()), ac.layers.Identity()) if is_inside else ac.load(by_height())
    path = saved(model, tmp_path, input_shapes=[("n", 2, "h", 3)] if is_inside else None)
    for x in (normal(2, 2, height, 3) for height in HEIGHTS):
        assert_close((runtime(path)(x), ac.Session(path).run(x)), (runtime(by_height())(x),) * 2)


def test_a_file_for_one_sample_with_an_if_takes_a_batch():
    model, x = by_height(), normal(3, 2, 4, 3)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert_close(ac.Session(model).run(x), one_by_one(runtime(model), x))


def test_an_if_on_a_size_that_depends_on_the_data_runs_in_the_tail():
    nodes = [
        node("Slice", "x zero count", "kept"),
        node("Size", "kept", "size"),
        node("Equal", "size nothing", "empty"),
        choice("empty", [node("Neg", "x", "a")], [node("Softmax", "kept", "b")]),
    ]
    model = typed(build(nodes, {"x": (4,), "count": (1,)}, stored={"zero": [0], "nothing": 0}), count=np.int64)
    session = ac.Session(model)
    for count in (np.array([0]), np.array([3])):
        assert_close(session.run(normal(4), count), runtime(model)(normal(4), count))


def by_rate(otherwise=None):
    """As a voice detector: one of two convolutions, by a scalar input, and then more layers."""
    nodes = [
        node("Equal", "rate high", "is_high"),
        choice("is_high", [node("Conv", "x a", "t", strides=[2])], [otherwise or node("Conv", "x b", "e")], "h"),
        node("Relu", "h", "r"),
        node("Conv", "r c", "s"),
        node("Tanh", "s", "u"),
        node("Conv", "u c"),
    ]
    stored = {"high": 16000, "a": normal(4, 2, 5), "b": normal(4, 2, 3), "c": normal(4, 4, 1)}
    model = typed(build(nodes, {"x": ("n", 2, 20), "rate": ()}, stored=stored), rate=np.int64)
    return shaped(model, y=("n", 4, None))


def test_an_if_on_data_takes_either_branch_and_plans_each_once(plans):
    session, run, x = ac.Session(by_rate()), runtime(by_rate()), normal(2, 2, 20)
    counts = []
    for rate in map(np.array, (16000, 8000, 16000, 8000)):
        assert_close(session.run(x, rate), run(x, rate))
        counts.append(len(plans))
    assert counts == [3, 5, 5, 5]  # the model; and for each rate, its branch and the layers after the If


@pytest.mark.parametrize("shapes", [None, [("n", 2, 20), ()]])
def test_an_if_on_data_is_saved_with_its_new_weights(shapes, tmp_path):
    model, x = ac.load(by_rate()), normal(2, 2, 20)
    session = ac.Session(model)
    session.run(x, 8000)
    model.load_state_dict({"b": normal(4, 2, 3, seed=1)}, strict=False)
    run = runtime(saved(model, tmp_path, input_shapes=shapes))
    for rate in map(np.array, (16000, 8000)):
        assert_close(session.run(x, rate), run(x, rate))
    assert not np.allclose(session.run(x, 8000), runtime(by_rate())(x, np.array(8000)))


def test_a_branch_sees_the_weights_that_its_run_began_with(monkeypatch):
    model, x, rate = ac.load(by_rate()), normal(2, 2, 20), np.array(8000)
    finish = Tail.finish

    def finish_after_an_update(*arguments):
        model.load_state_dict({"b": np.zeros((4, 2, 3))}, strict=False)
        return finish(*arguments)

    monkeypatch.setattr(Tail, "finish", finish_after_an_update)
    session = ac.Session(model)
    assert_close(session.run(x, rate), runtime(by_rate())(x, rate))
    assert not session.run(x, rate).any()


def test_an_unsupported_node_in_a_branch_matters_only_when_that_is_taken(tmp_path):
    session, x = ac.Session(by_rate(node("Det", "x", "e", name="det"))), normal(2, 2, 20)
    assert_close(session.run(x, 16000), runtime(by_rate())(x, np.array(16000)))
    with pytest.raises(ac.UnsupportedError, match=r'"h/else/det" needs Det'):
        session.run(x, 8000)
    with pytest.raises(ac.UnsupportedError, match='Det: "h/else/det"'):
        ac.save(session.model, tmp_path / "model.onnx")


def with_functions(nodes, **functions):
    """Each function takes `a` and gives `b`."""
    model = build(nodes, {"x": (3,)})
    model.opset_import.append(helper.make_opsetid("local", 1))
    for name, body in functions.items():
        model.functions.append(helper.make_function("local", name, ["a"], ["b"], body, model.opset_import))
    return model


def local(function, inputs="a", outputs="b", **attrs):
    return node(function, inputs, outputs, domain="local", **attrs)


def test_functions_take_attributes_and_defaults_through_other_functions():
    leaky, outer = node("LeakyRelu", "a", "x"), local("Leaky")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    outer.attribute.add(name="slope", ref_attr_name="steep", type=onnx.AttributeProto.FLOAT)
    model = with_functions(
        [local("Outer", "x", "h", steep=3.0), local("Outer", "h", "y")],
        Leaky=[leaky, node("Add", "x x", "b")],
        Outer=[outer],
    )
    model.functions[0].attribute_proto.append(helper.make_attribute("slope", 0.25))
    assert_close(ac.Session(model).run([-1, 0, 1]), np.float32([-1 * 3 * 2 * 0.25 * 2, 0, 4]))


def test_a_missing_operator_in_a_function_is_named_with_its_call():
    model = with_functions([local("F", "x", "y", name="first")], F=[node("Mystery", "a", "b", name="m")])
    with pytest.raises(ac.UnsupportedError, match='Mystery: "first/m"'):
        ac.load(model)


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"F0": [local("F1")], "F1": [local("F0")]}, "calls itself"),
        ({f"F{i}": [local(f"F{i + 1}", "a", "h"), local(f"F{i + 1}", "h")] for i in range(50)}, "limit for nodes"),
        ({f"F{i}": [local(f"F{i + 1}")] for i in range(2000)}, "limit for nested functions"),
    ],
)
def test_functions_without_end_are_refused(functions, cause):
    with pytest.raises(ac.ModelError, match=cause):
        ac.load(with_functions([local("F0", "x", "y")], **functions))


@pytest.mark.parametrize(
    "call", [node("Shrink", "h", lambd=0.3), node("MeanVarianceNormalization", "h"), node("Celu", "h", alpha=2.0)]
)
def test_an_operator_that_onnx_defines_by_a_body_runs(call):
    model, x = build([node("Neg", "x", "h"), call], {"x": (2, 3, 4, 5)}, opset=18), normal(2, 3, 4, 5)
    assert_close(ac.Session(model).run(x), runtime(model)(x))
