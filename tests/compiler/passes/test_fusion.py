import numpy as np

import anyconv as ac
from torch_oracle import OURS, assert_close, check, normal, of_function, wired

X = normal(2, 8, 6, 7)


def work(session, x=X):
    """The steps that are not only a change of layout or of device."""
    return [row for row in session.explain(x) if row.op not in ("reorder", "upload", "download")]


def test_batch_norm_residual_and_relu_are_part_of_the_convolution(place):
    session = check(wired(lambda m, F, x: F.relu(x + m.norm_b(m.b(F.relu(m.norm_a(m.a(x))))))), X, place=place)
    if place.backend != "opencl":  # whose fixed kernels take no epilogue
        assert [(row.layer, row.op, row.fused) for row in work(session)] == [
            ("a", "conv", ("batch_norm", "bias", "relu")),
            ("b", "conv", ("batch_norm", "bias", "add", "relu")),
        ]


def test_a_linear_layer_absorbs_its_bias_and_activation_whatever_the_rank():
    session = ac.Session(ac.Sequential(ac.layers.Linear(7, 5), ac.layers.GELU()))
    assert [row.op for row in session.explain(X)] == ["matmul"]


def test_nested_concatenations_of_convolutions_copy_nothing():
    session = check(wired(lambda m, F, x: F.max_pool2d(F.cat([F.cat([m.a(x), m.b(x)], 1), F.relu(m.b(x))], 1), 2)), X)
    assert [row.op for row in work(session)] == ["conv", "conv", "conv", "max_pool"]


def test_transposes_that_cancel_copy_nothing():
    conv = ac.layers.Conv2d(7, 7, 1)
    model = ac.Sequential(
        of_function(lambda F, x: x.permute(0, 3, 1, 2))(OURS),
        conv,
        of_function(lambda F, x: F.relu(x.permute(0, 2, 3, 1)))(OURS),
    )
    session = ac.Session(model)
    assert [row.op for row in session.explain(X)] == ["conv"]
    assert_close(session.run(X), np.maximum(X.astype(float) @ conv.weight.data[:, :, 0, 0].T + conv.bias.data, 0))


def test_work_on_constants_and_weights_is_no_step_of_a_run():
    session = ac.Session(wired(lambda m, F, x: x * F.exp(m.norm_a.weight[:, None, None] + F.sqrt(np.float32(4))))(OURS))
    assert [row.op for row in session.explain(X)] == ["mul"]
    assert_close(session.run(X), X * np.exp(3.0))


def test_a_chain_longer_than_one_program_is_split():
    def chain(F, x):
        for i in range(80):
            x = x + F.tanh(x[i % 2] * 0.1) * 0.01
        return x

    check(of_function(chain), normal(2, 9))


def random_wiring(seed):
    """A graph with branches, shared values, views and reductions, all of one shape."""
    steps = [
        lambda m, F, a, b: m.a(a),
        lambda m, F, a, b: m.norm_a(m.b(a)),
        lambda m, F, a, b: F.tanh(a) + b,
        lambda m, F, a, b: a * F.sigmoid(b),
        lambda m, F, a, b: F.silu(a),
        lambda m, F, a, b: F.cat([a[:, 3:], b[:, :3]], 1),
        lambda m, F, a, b: F.cat([F.tanh(a), m.a(b)], 1)[:, 4:12],
        lambda m, F, a, b: a - b.mean((2, 3), keepdim=True),
        lambda m, F, a, b: a * F.tanh(b.sum(1, keepdim=True) * 0.3),
        lambda m, F, a, b: F.avg_pool2d(a, 3, 1, 1),
        lambda m, F, a, b: a.transpose(2, 3).reshape(*a.shape),
        lambda m, F, a, b: F.softmax(a, 1) + b,
    ]

    def wiring(m, F, x):
        random, values = np.random.default_rng(seed), [x]
        for _ in range(10):
            a, b = (values[max(0, len(values) - random.geometric(0.5))] for _ in range(2))
            values.append(steps[random.integers(len(steps))](m, F, a, b))
        return values[-1] + values[-2] * values[random.integers(len(values))]

    return wiring


def test_random_graphs_match_pytorch(place):
    for seed in place.cases(12):
        check(wired(random_wiring(seed)), X, place=place)


def test_a_product_joins_its_sum_where_it_cannot_be_the_convolutions_epilogue():
    def twice(m, F, x):
        y = m.b(x)
        return (y * x).sum((2, 3), keepdim=True) + y

    assert [(row.op, row.fused) for row in work(check(wired(twice), X))] == [
        ("conv", ()),
        ("mul", ("sum",)),
        ("add", ()),
    ]
