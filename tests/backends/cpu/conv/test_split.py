"""float32 as split bf16 products. test_guard.py holds it to the cases of Winograd's guard too."""

import numpy as np
import pytest

import anyconv as ac
from anyconv.backends.cpu import host_engine
from anyconv.ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, MATMUL
from anyconv.ops.window import slide
from backends.cpu.rig import claims, record, run_claim
from differential import oracles
from placements import SPLIT_SETS, HostWith

pytestmark = pytest.mark.parametrize("isa", SPLIT_SETS)


def split(isa, op, arrays, window):
    engine, node = host_engine(isa=isa, threads=2), record(op, *arrays, window=window, groups=1)
    (claim,) = (claim for _, claim in claims(engine, node) if claim.algorithm == "split bf16")
    return run_claim(engine, claim, dict(zip(node.inputs, arrays, strict=True)), node.outputs)[0]


@pytest.mark.parametrize("window", [slide((9, 8), (1, 1)), slide((9, 8), (3, 3), (2, 2), pads=(1,) * 4)])
def test_ordinary_data_is_split_and_stays_well_within_the_bound(isa, window):
    rng = np.random.default_rng(0)
    shapes = (2, 70, *window.input), (40, 70, *window.kernel), (2, 40, *window.output)
    x, weight, grad = (rng.standard_normal(shape, np.float32) for shape in shapes)
    passes = [(CONV, (x, weight)), (CONV_INPUT_GRAD, (grad, weight)), (CONV_WEIGHT_GRAD, (x, grad))]
    for (op, arrays), expected in zip(
        passes, oracles.convolution(x, weight, np.zeros(40), grad, window, 1), strict=True
    ):
        error = np.linalg.norm(split(isa, op, arrays, window) - expected) / np.linalg.norm(expected)
        assert 1e-6 < error < 1e-5, op  # a direct sum would be below 1e-6


def test_a_filter_that_picks_a_channel_keeps_all_its_bits(isa):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 64, 5, 7), np.float32), rng.standard_normal((70, 64, 1, 1), np.float32)
    weight[40] = np.eye(64)[9, :, None, None]
    np.testing.assert_array_equal(split(isa, CONV, (x, weight), slide((5, 7), (1, 1)))[:, 40], x[:, 9])


@pytest.mark.parametrize("value", [np.inf, -np.inf, 3.4e38])
def test_a_value_that_rounds_to_infinity_gives_no_nan(isa, value):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 40, 5, 7), np.float32), rng.standard_normal((33, 40, 1, 1), np.float32) / 9
    x[0, 3, 2, 2] = value
    found = split(isa, CONV, (x, weight), slide((5, 7), (1, 1)))
    np.testing.assert_allclose(found, np.einsum("nchw,kc->nkhw", x, weight[..., 0, 0], dtype=float), 2e-5, 2e-5)


def test_it_is_the_default_where_it_wins_and_never_the_avx_backend(isa):
    x = np.random.default_rng(0).standard_normal((1, 256, 14, 14), np.float32)
    model = ac.Sequential(ac.layers.Conv2d(256, 256, 1), ac.layers.AdaptiveAvgPool2d(1), ac.layers.Conv2d(256, 4, 1))

    def algorithms(**options):
        return [row.algorithm for row in ac.Session(model, HostWith(isa), **options).explain(x) if row.op == "conv"]

    assert algorithms(threads=2) == ["split bf16", "dot"]
    assert algorithms(threads=2, backend="avx") == ["gemm", "dot"]


def test_a_plan_rounds_no_layer_for_a_small_share_of_its_time(isa):
    x, nn = np.zeros((1, 256, 14, 14), np.float32), ac.layers
    model = ac.Sequential(nn.Conv2d(256, 256, 1), nn.Upsample(scale_factor=32), nn.Conv2d(256, 256, 7, groups=256))

    def first_algorithm(model, **options):
        rows = ac.Session(model, HostWith(isa), threads=2, **options).explain(x)
        return next(row.algorithm for row in rows if row.op == "conv")

    assert first_algorithm(model[0]) == first_algorithm(model, backend="amx") == "split bf16"
    assert first_algorithm(model).endswith("gemm")


@pytest.mark.parametrize(("rows", "is_offered"), [(1, False), (31, False), (32, True)])
def test_it_declines_a_layer_whose_few_results_could_all_cancel(isa, rows, is_offered):
    x, weight, window = (
        np.ones((1, 64, rows, 1), np.float32),
        np.ones((1, 64, 1, 1), np.float32),
        slide((rows, 1), (1, 1)),
    )
    convolution = record(CONV, x, weight, window=window, groups=1)
    for node in convolution, record(MATMUL, x[..., 0].swapaxes(1, 2), weight[..., 0]):
        assert any(claim.algorithm == "split bf16" for _, claim in claims(host_engine(isa=isa), node)) == is_offered
