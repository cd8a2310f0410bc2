"""A file that declares a batch of 1 gives each sample what it would get alone, or names the node that prevents it."""

import numpy as np
import pytest

import anyconv as ac
from onnx_oracle import assert_close, build, node, normal, one_by_one, runtime, saved

STORED = {
    "flat": [1, 24],
    "open": [1, -1],
    "bare": [24],
    "rows": [4, 6],
    "groups": [2, 2, 6],
    "image": [1, 4, 2, 3],
    "middle": [4, 1, 6],
    "all": [-1],
    "strided": [[[0, 6], [3, -1]]],
    "zero": [0],
    "one": [1],
    "w": normal(6, 6),
    "token": normal(1, 1, 6),
    "tokens": [1, 4, 6],
    "table": normal(3, 1, 1, 1),
}
SAFE = {
    "fixed": [node("Reshape", "x flat")],
    "fixed-and-open": [node("Reshape", "x open")],
    "strided": [node("Reshape", "x all", "a"), node("Gather", "a strided")],
    "rows": [node("Reshape", "x rows", "a"), node("MatMul", "a w", "b"), node("Reshape", "b flat")],
    "class-token": [
        node("Reshape", "x tokens", "a"),
        node("MatMul", "a w", "b"),
        node("Concat", "token b", "c", axis=1),
        node("MatMul", "c w"),
    ],
    "shuffle": [
        node("Reshape", "x groups", "a"),
        node("Transpose", "a", "b", perm=[1, 0, 2]),
        node("Transpose", "b", "c", perm=[1, 0, 2]),
        node("Reshape", "c image"),
    ],
    "tokens-first": [
        node("Transpose", "x", "a", perm=[1, 0, 2, 3]),
        node("Reshape", "a rows", "b"),
        node("MatMul", "b w", "c"),
        node("Reshape", "c middle", "d"),
        node("Transpose", "d", perm=[1, 0, 2]),
    ],
    "batch-second": [
        node("Transpose", "x", "a", perm=[1, 0, 2, 3]),
        node("Reshape", "a middle", "b"),
        node("Softmax", "b", "c", axis=0),
        node("Transpose", "c", perm=[1, 0, 2]),
    ],
}
UNSAFE = {
    "sum": [node("ReduceSum", "x", name="culprit")],
    "softmax": [node("Softmax", "x", axis=0, name="culprit")],
    "slice": [node("Slice", "x zero one", name="culprit")],
    "concat": [node("Concat", "x x", axis=0, name="culprit")],
    "broadcast": [node("Add", "x table", name="culprit")],
    "squeeze": [node("Squeeze", "x zero", name="culprit")],
    "no-axis": [node("Reshape", "x bare", name="culprit")],
    "product": [node("Flatten", "x", "a"), node("Gemm", "a a", transA=1, name="culprit")],
    "count": [node("Size", "x", "a"), node("Cast", "a", "b", to=1), node("Div", "x b", name="culprit")],
}


@pytest.mark.parametrize("name", SAFE)
def test_a_batch_gives_what_its_samples_give_alone(name, tmp_path):
    model = build(SAFE[name], {"x": (1, 4, 2, 3)}, stored=STORED)
    ac.save(ac.load(model), tmp_path / "m.onnx", input_shapes=[("batch", 4, 2, 3)])
    for batch in (1, 2, 3, 4):
        x = normal(batch, 4, 2, 3)
        expected = one_by_one(runtime(model), x)
        assert_close(ac.Session(model).run(x), expected)
        assert_close(runtime(tmp_path / "m.onnx")(x), expected)


@pytest.mark.parametrize("name", UNSAFE)
def test_a_node_that_would_mix_samples_is_named(name):
    model = build(UNSAFE[name], {"x": (1, 4, 2, 3)}, stored=STORED)
    session, x = ac.Session(model), normal(3, 4, 2, 3)
    assert_close(session.run(x[:1]), runtime(model)(x[:1]))
    with pytest.raises(ac.ShapeError, match=r'"culprit".*batch of 1'):
        session.run(x)


def test_saving_frees_the_sizes_that_a_fully_convolutional_file_declares(tmp_path):
    def file(shape):
        return build([node("Conv", "x kernel")], {"x": shape}, stored={"kernel": normal(2, 3, 3, 3)})

    model, x = ac.load(file((10, 3, 32, 32))), normal(3, 3, 9, 14)
    for shape in (("batch", 3, "height", "width"), x.shape):
        assert_close(ac.Session(saved(model, tmp_path, input_shapes=[shape])).run(x), runtime(file(x.shape))(x))
    with pytest.raises(ac.ShapeError, match=r"\(10, 3, 32, 32\).*`input_shapes` frees"):
        ac.Session(model).run(x)


@pytest.mark.parametrize("batch", [1, "batch"])
def test_saving_does_not_free_a_batch_that_a_node_has_built_in(batch, tmp_path):
    model = build([node("Reshape", "x pair", name="culprit")], {"x": (2, 6)}, stored={"pair": [2, -1]})
    with pytest.raises(ac.ShapeError, match=r'"culprit".*only the batch size that it declares'):
        ac.save(ac.load(model), tmp_path / "m.onnx", input_shapes=[(batch, 6)])


def test_each_sample_draws_its_own_noise():
    model = build([node("RandomNormalLike", "x", "noise"), node("Add", "x noise")], {"x": (1, 500)})
    assert np.abs(np.corrcoef(ac.Session(model).run(np.zeros((3, 500)))) - np.eye(3)).max() < 0.25


def test_an_empty_batch_gives_an_empty_output():
    model = build(SAFE["fixed"], {"x": (1, 4, 2, 3)}, stored=STORED)
    assert ac.Session(model).run(np.zeros((0, 4, 2, 3))).shape == (0, 24)


def test_a_slice_that_is_empty_only_for_a_batch_is_refused():
    model = build([node("Slice", "x start end")], {"x": (1, 3)}, stored={"start": [-1], "end": [1]})
    with pytest.raises(ac.ShapeError, match="one sample at a time"):
        ac.Session(model).run(normal(2, 3))
