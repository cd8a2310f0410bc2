"""The claims that take bf16. The differential run has their random geometries and epilogues."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from anyconv.backends.cpu.engine import HostEngine
from anyconv.ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, MATMUL
from anyconv.ops.window import slide
from backends.cpu.rig import claims, integers, map_node, record, run_claim
from differential import oracles
from placements import BF16_SETS


@pytest.fixture(params=BF16_SETS)
def engine(request):
    return HostEngine(request.param, 3, 64 << 10, allows_bf16=True)


def run_gemm(engine, node, arrays, is_bf16):
    (claim,) = (claim for _, claim in claims(engine, node) if claim.algorithm == "bf16")
    return run_claim(engine, claim, dict(zip(node.inputs, arrays, strict=True)), node.outputs, 0, is_bf16)[0]


def rounded(array):
    return array.astype(np.float32).astype(bfloat16).astype(np.float32)


def passes(x, weight, grad, window):
    bias = np.zeros(len(weight), np.float32)
    operands = [(CONV, (x, weight)), (CONV_INPUT_GRAD, (grad, weight)), (CONV_WEIGHT_GRAD, (x, grad))]
    expected = oracles.convolution(rounded(x), rounded(weight), bias, rounded(grad), window, 1)
    for (op, arrays), result in zip(operands, expected, strict=True):
        yield record(op, *arrays, window=window, groups=1), arrays, result


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "window"),
    [
        (1, 300, 270, slide((1, 1), (1, 1))),
        (2, 448, 40, slide((9, 9), (1, 1))),
        (2, 3, 24, slide((61, 47), (7, 7), (2, 2), pads=(3, 3, 3, 3))),
        (1, 2, 5, slide((2, 1301), (2, 9), pads=(1, 700, 0, 4))),
        (1, 33, 5, slide((3, 400), (3, 3), pads=(1, 1, 1, 1))),  # a band is less than a row
        (2, 20, 17, slide((14, 14), (3, 3), dilations=(12, 12), pads=(12,) * 4)),
        (2, 3, 5, slide((2, 4000), (2, 3), dilations=(1, 300), pads=(0, 600, 0, 0))),  # taps are over a band apart
        (1, 3, 20, slide((32, 32), (16, 16), (16, 16))),
        (1, 2, 2, slide((2, 2), (2, 2), (10**5, 10**5), pads=(10**5, 0, 0, 0))),
        (1, 2, 2, slide((2, 2), (2, 2), dilations=(1, 10**5), pads=(0, 10**5, 0, 0))),
    ],
)
def test_operands_are_rounded_to_nearest_and_summed_in_float32(engine, batch, inputs, outputs, window):
    rng = np.random.default_rng(0)
    shapes = (batch, inputs, *window.input), (outputs, inputs, *window.kernel), (batch, outputs, *window.output)
    for node, arrays, expected in passes(*(rng.standard_normal(shape, np.float32) for shape in shapes), window):
        found = run_gemm(engine, node, arrays, lambda edge: False)
        assert np.linalg.norm(found - expected) <= 1e-6 * np.linalg.norm(expected), node.op


@pytest.mark.parametrize(("channels", "side"), [(3, 3), (32, 1), (17, 1), (40, 3)])
def test_an_infinity_reaches_only_the_outputs_that_read_it(engine, channels, side):
    rng, window = np.random.default_rng(0), slide((5, 6), (side, side), pads=(side // 2,) * 4)
    x, weight = integers(rng, 2, channels, 5, 6), rng.choice(np.float32([-1, 1]), (19, channels, side, side))
    x[0, 0, 4, 5] = np.inf
    readers = np.zeros((2, 19, 5, 6), bool)
    readers[0, :, 4 - side // 2 :, 5 - side // 2 :] = True
    found = run_gemm(engine, record(CONV, x, weight, window=window, groups=1), (x, weight), lambda edge: True)
    np.testing.assert_array_equal(np.isinf(found), readers)
    assert not np.isnan(found).any()


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [(1, 1, 8, 1), (1, 1, 515, 77), (3, 37, 32, 65), (1, 70, 150, 90), (2, 9, 9, 1)],
)
def test_matmul_is_exact_however_the_operands_lie_and_are_stored(engine, batch, rows, depth, columns):
    rng = np.random.default_rng(0)
    a, b = integers(rng, batch, rows, depth), integers(rng, batch, depth, columns)
    layouts = [(each, each.transpose(0, 2, 1).copy().transpose(0, 2, 1)) for each in (a, b)]
    for *arrays, is_bf16 in itertools.product(*layouts, (False, True)):
        found = run_gemm(engine, record(MATMUL, *arrays), arrays, lambda edge, is_bf16=is_bf16: is_bf16)
        np.testing.assert_array_equal(found, (a @ b).astype(found.dtype))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_map_loads_and_stores_bf16_and_sums_in_float32(engine, order):
    rng = np.random.default_rng(0)
    x = rounded(rng.standard_normal((3, 700, 37))).transpose(order).copy().transpose(order)
    scale = rng.standard_normal(37, np.float32)
    node = map_node([("mul", 0, 1)] * 2, [x, scale], x.shape, [None, "sum"], axes=(0, 1))
    for _, claim in claims(engine, node):
        values = dict(zip(node.inputs, (x, scale), strict=True))
        stored, total = run_claim(engine, claim, values, node.outputs, 0, lambda edge: edge.shape == x.shape)
        assert stored.dtype == bfloat16
        np.testing.assert_array_equal(stored, (x * scale).astype(bfloat16))
        np.testing.assert_allclose(total.ravel(), (x * scale).sum((0, 1), float), atol=1e-4)


@pytest.mark.parametrize("channels", [16, 24, 64, 112])
@pytest.mark.parametrize("gap", [0, 16])
def test_a_map_computes_on_rows_of_either_type_where_they_lie(engine, channels, gap):
    rng = np.random.default_rng(0)
    x, other = rounded(rng.standard_normal((2, 45, channels)))
    scale = rng.standard_normal(channels, np.float32)
    product = ("mul", 0, 2)
    node = map_node([product, ("max", ("add", product, 1), 0.0)], [x, other, scale], x.shape)
    values = dict(zip(node.inputs, (x, other, scale), strict=True))
    for (_, claim), narrow in itertools.product(claims(engine, node), (node.inputs[:1], (), node.inputs[:2])):
        for stored in (node.outputs, node.outputs[1:]):
            found = run_claim(engine, claim, values, node.outputs, gap, {*narrow, *stored}.__contains__)
            for result, expected in zip(found, (x * scale, np.maximum(x * scale + other, 0)), strict=True):
                np.testing.assert_array_equal(result, expected.astype(result.dtype))


def test_silu_adds_little_to_the_rounding_of_any_bf16(engine):
    x = np.arange(1 << 16, dtype=np.uint16).view(bfloat16).astype(np.float32)
    x = x[(np.abs(x) > 1e-30) & ((x > -80) | (x < -110))]  # others are, or give, almost denormals
    with np.errstate(all="ignore"):
        expected = x / (1 + np.exp(-x.astype(np.float64)))
    node = map_node([("mul", 0, ("sigmoid", 0))], [x], x.shape)
    for _, claim in claims(engine, node):
        (found,) = run_claim(engine, claim, {node.inputs[0]: x}, node.outputs, 0, lambda edge: True)
        np.testing.assert_allclose(found.astype(np.float64), expected, rtol=2**-8 + 2e-4, atol=1e-40)
