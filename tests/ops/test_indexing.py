import numpy as np
import pytest
import torch

import anyconv as ac
from anyconv.graph import as_edge, call
from anyconv.ops.primitives import GATHER, SCATTER
from onnx_oracle import assert_close, build, node, normal, runtime
from torch_oracle import OURS, check, of_function


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def function(forward):
    return of_function(lambda F, *inputs: forward(*inputs))(OURS)


@pytest.mark.parametrize("axis", range(3))
def test_gathered_elements_and_their_gradient_match_pytorch(place, axis):
    indices = integers(0, 3, 3, 4, 17)

    def forward(F, x):
        if F is ac.ops:
            return call("GatherElements", x, indices, axis=axis)
        return x.gather(axis, torch.tensor(indices))

    session = check(of_function(forward), normal(3, 5, 17), place=place)
    assert all(row.backend is not None for row in session.explain(normal(3, 5, 17)))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin"), ("mean", "mean")]
)
def test_scattered_elements_and_their_gradients_match_pytorch(ours, theirs):
    indices = integers(0, 4, 9, 3)

    def forward(F, x, updates):
        if F is ac.ops:
            return call("ScatterElements", x, indices, updates, reduction=ours)
        return x.scatter_reduce(0, torch.tensor(indices), updates, theirs)

    check(of_function(forward), np.round(normal(5, 3) * 2), np.round(normal(9, 3) * 2))


@pytest.mark.parametrize(
    ("op", "indices", "updates", "attrs"),
    [
        ("Gather", integers(-5, 5, 3, 4), None, {"axis": 1}),
        ("Gather", np.array([0, 2, 4]), None, {"axis": -2}),
        ("GatherND", integers(-4, 4, 3, 2, 2), None, {}),
        ("GatherND", integers(-5, 5, 4, 3, 2), None, {"batch_dims": 1}),
        ("ScatterND", np.array([[3, -1], [0, 2], [-2, 1]]), (3, 6), {}),
        ("ScatterND", integers(0, 2, 7, 1), (7, 5, 6), {"reduction": "add"}),
        ("ScatterElements", np.array([[[5, 0], [1, -2]]]), (1, 2, 2), {"axis": 2}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_indices_from_the_data_or_from_the_file_give_what_onnx_runtime_gives(op, indices, updates, attrs, dtype):
    x, more = (normal(4, 5, 6) * 99).astype(dtype), [(normal(*updates) * 99).astype(dtype)] if updates else []
    stored = dict(zip("iu", [indices, *more], strict=False))
    model = build(
        [node(op, " ".join(["x", *stored]), **attrs)], {"x": x.shape}, stored=stored, dtype=1 if x.itemsize == 4 else 7
    )
    expected = runtime(model)(x)
    assert_close(ac.Session(model).run(x), expected)
    assert_close(ac.Session(function(lambda *edges: call(op, *edges, **attrs))).run(x, indices, *more), expected)


def test_an_index_that_names_nothing_gathers_zero_and_scatters_nowhere(place):
    def forward(x, indices):
        zeros = as_edge(np.zeros(3))
        return GATHER(x, indices, axis=0), SCATTER(zeros, indices, indices * 0.0 + 1, axis=0, reduction="add")

    x = np.array([1, 2, 3], np.float32)
    for indices in (np.array([-3, 2, 3, -4, 1e30, np.nan]), np.array([-3, 2, 3, -4, 2**32, -(2**63)])):
        gathered, counts = place.session(function(forward)).run(x, indices)
        assert gathered.tolist() == [1, 3, 0, 0, 0, 0]
        assert counts.tolist() == [1, 0, 1]


def test_a_scatter_gives_the_same_bits_with_any_number_of_threads():
    indices, updates = integers(0, 50, 4000, 1), normal(4000, 40)
    expected = np.zeros((50, 40), np.float32)
    np.add.at(expected, indices[:, 0], updates)
    model = function(lambda i, u: call("ScatterND", expected * 0, i, u, reduction="add"))
    for threads in (1, 3):
        np.testing.assert_array_equal(ac.Session(model, threads=threads).run(indices, updates), expected)


def test_a_fixed_index_out_of_range_is_refused_with_its_value():
    with pytest.raises(ac.ShapeError, match="indices from -4 to 3, got 4"):
        ac.Session(function(lambda x: call("Gather", x, [1, 4]))).run(normal(4))


def test_a_computed_index_out_of_range_is_refused_too(place):
    session = place.session(function(lambda x, i: call("Gather", x, i * 2)))
    assert session.run([5.0, 6, 7], [1, -1]).tolist() == [7, 6]
    with pytest.raises(ac.ShapeError, match="indices from -3 to 2, but gets others"):
        session.run([5.0, 6, 7], [1, 2])
