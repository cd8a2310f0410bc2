import itertools
from functools import partial

import numpy as np
import pytest

from anyconv.backends.cpu import host_engine
from anyconv.ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from anyconv.ops.window import slide
from backends.cpu.rig import (
    EPILOGUES,
    Surroundings,
    assert_matches,
    claims,
    epilogue_shapes,
    fractions,
    integers,
    is_fast_algorithm,
    map_node,
    record,
    run_all,
    run_claim,
)
from differential.oracles import convolution as oracle


def check_all_passes(engine, draw, batch, inputs, outputs, window, groups=1, gap=0, is_exact=True):
    x, weight = draw(batch, inputs, *window.input), draw(outputs, inputs // groups, *window.kernel)
    bias, grad = draw(outputs), draw(batch, outputs, *window.output)
    passes = [(CONV, (x, weight, bias)), (CONV_INPUT_GRAD, (grad, weight)), (CONV_WEIGHT_GRAD, (x, grad))]
    names = set()
    for (op, arrays), expected in zip(passes, oracle(x, weight, bias, grad, window, groups), strict=True):
        for name, (found,) in run_all(engine, record(op, *arrays, window=window, groups=groups), arrays, gap):
            assert_matches(f"{op} {name} {x.shape} {weight.shape} {window}", found, expected, is_exact=is_exact)
            names.add(name)
    return names


def random_window(rng):
    kernel, stride, dilation = rng.integers(1, 6, 2), rng.integers(1, 4, 2), rng.choice([1, 1, 2, 3], 2)
    pads = rng.integers(0, 4, 4)
    size = np.maximum((kernel - 1) * dilation + 1 - pads[:2] - pads[2:], 1) + rng.choice([0, 1, 4, 17], 2)
    return slide(*(values.tolist() for values in (size, kernel, stride, dilation, pads)))


def test_all_passes_are_exact_on_random_geometries(engine):
    rng = np.random.default_rng(0)
    for _ in range(40):
        groups, (inputs, outputs) = int(rng.choice([1, 1, 2, 3])), rng.choice([1, 3, 8, 17, 65], 2).tolist()
        batch, gap = int(rng.integers(1, 3)), int(rng.choice([0, 3]))
        shape = batch, groups * inputs, groups * outputs
        check_all_passes(engine, lambda *size: integers(rng, *size), *shape, random_window(rng), groups, gap)


def test_depthwise_is_exact_on_random_geometries(engine):
    rng = np.random.default_rng(1)
    usual = [slide((9, 31), (k, k), (s, s), pads=(k // 2,) * 4) for k, s in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]]
    for window in usual + [random_window(rng) for _ in range(20)]:
        channels, gap = int(rng.choice([17, 32, 65] if window in usual else [1, 3, 17, 65])), int(rng.choice([0, 3]))
        names = check_all_passes(
            engine, lambda *size: integers(rng, *size), 2, channels, channels, window, channels, gap
        )
        assert "avx depthwise" in names


def test_groups_that_fit_in_a_vector_are_exact(engine):
    rng = np.random.default_rng(7)
    usual = [slide((5, width), (3, 3), (s, s), pads=(1,) * 4) for width, s in [(19, 1), (5, 1), (17, 2)]]
    for window in usual + [random_window(rng) for _ in range(6)]:
        width, groups = int(rng.choice([2, 4, engine.costs.lanes])), int(rng.choice([2, 3, 9]))
        channels = width * groups
        names = check_all_passes(engine, lambda *size: integers(rng, *size), 2, channels, channels, window, groups, 3)
        assert "avx narrow groups" in names


def test_few_output_channels_are_exact_column_by_column(engine):
    rng = np.random.default_rng(8)
    for inputs, outputs in [(17, 3), (1, 9), (6, 1), (3, 40)]:  # few outputs in the forward pass, or in the gradient
        for window in [slide((6, 19), (3, 5), pads=(1, 2, 0, 6)), slide((9, 12), (2, 3), dilations=(3, 2))]:
            names = check_all_passes(engine, lambda *size: integers(rng, *size), 2, inputs, outputs, window, gap=3)
            assert "avx columns" in names


def test_winograd_takes_a_few_wide_groups(engine):
    rng, window = np.random.default_rng(9), slide((9, 7), (3, 3), pads=(1, 1, 1, 1))
    for draw in (integers, fractions):
        names = check_all_passes(engine, partial(draw, rng), 2, 3 * 17, 3 * 19, window, 3, 1, is_exact=draw is integers)
        assert "nnpack winograd F(4,3)" in names


def test_few_channels_are_read_in_any_layout(engine):
    rng = np.random.default_rng(6)
    for order in itertools.permutations(range(4)):

        def draw(*size, order=order):
            array = integers(rng, *size)
            return array if len(size) < 4 else array.transpose(order).copy().transpose(np.argsort(order))

        check_all_passes(engine, draw, 2, 3, 6, slide((5, 11), (3, 2), (1, 2), pads=(1, 0, 2, 1)))


def test_a_channel_multiplier_is_not_mistaken_for_depthwise(engine):
    rng = np.random.default_rng(2)
    names = check_all_passes(engine, lambda *size: integers(rng, *size), 1, 8, 16, slide((6, 6), (3, 3)), groups=8)
    assert "avx depthwise" not in names


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "size", "pads"),
    [
        (1, 1, 1, (1, 1), (1, 1, 1, 1)),
        (8, 4, 4, (1, 1), (1, 1, 1, 1)),
        (2, 3, 17, (13, 7), (0, 0, 1, 1)),
        (1, 65, 33, (7, 1), (3, 2, 0, 4)),
        (3, 17, 8, (50, 45), (1, 1, 1, 1)),
        (1, 160, 144, (14, 14), (1, 1, 1, 1)),
        (1, 4100, 5, (6, 6), (1, 1, 1, 1)),  # one running sum of so many channels would round too much
    ],
)
def test_winograd_is_accurate_on_normal_data(engine, batch, inputs, outputs, size, pads):
    rng = np.random.default_rng(3)
    window = slide(size, (3, 3), pads=pads)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(batch, inputs, *size), (outputs, inputs, 3, 3)])
    bias, grad = (rng.standard_normal(shape, np.float32) for shape in [(outputs,), (batch, outputs, *window.output)])
    passes = [(CONV, (x, weight, bias)), (CONV_INPUT_GRAD, (grad, weight)), (CONV_WEIGHT_GRAD, (x, grad))]
    for (op, arrays), expected in zip(passes, oracle(x, weight, bias, grad, window, 1), strict=True):
        results = dict(run_all(engine, record(op, *arrays, window=window, groups=1), arrays, gap=1))
        tiles = (2, 4, 6) if expected.size >= 32 else (2,)
        assert {f"nnpack winograd F({tile},3)" for tile in tiles} <= set(results)
        for name, (found,) in results.items():
            assert np.linalg.norm(found - expected) <= 2e-5 * np.linalg.norm(expected), f"{op} {name}"


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "window"),
    [
        (1, 300, 270, slide((1, 1), (1, 1))),
        (2, 1100, 40, slide((9, 9), (1, 1))),
        (2, 3, 24, slide((61, 47), (7, 7), (2, 2), pads=(3, 3, 3, 3))),
        (2, 2, 5, slide((2, 1301), (2, 9), pads=(1, 700, 0, 4))),
        (2, 20, 17, slide((14, 14), (3, 3), dilations=(12, 12), pads=(12,) * 4)),
        (1, 1, 1, slide((200, 190), (2, 2))),  # each task of a depthwise weight gradient sums several stretches
        (1, 3, 20, slide((32, 32), (16, 16), (16, 16))),
        (1, 2, 2, slide((2, 2), (2, 2), (10**5, 10**5), pads=(10**5, 0, 0, 0))),
    ],
)
def test_large_and_lopsided_shapes_are_exact(engine, batch, inputs, outputs, window):
    rng = np.random.default_rng(4)
    check_all_passes(engine, lambda *size: integers(rng, *size), batch, inputs, outputs, window)


@pytest.mark.parametrize(("expression", "formula"), EPILOGUES)
def test_a_claimed_epilogue_gives_what_the_map_would(engine, expression, formula):
    rng = np.random.default_rng(5)
    cases = [
        (19, 1, slide((9, 11), (3, 3), pads=(1, 1, 1, 1))),
        (5, 1, slide((21, 35), (7, 4), pads=(3, 1, 2, 2))),
        (19, 19, slide((9, 17), (3, 3), (2, 2))),
        (34, 2, slide((5, 6), (3, 3))),
        (16, 2, slide((8, 8), (1, 1), (2, 2))),
        (600, 1, slide((1, 1), (1, 1))),
        (2100, 2100, slide((2, 2), (1, 1))),
    ]
    tiled = [(fractions, case) for case in cases if case[2].stride == (1, 1) and case[2].taps > 1]
    for draw, (channels, groups, window) in [(integers, case) for case in cases] + tiled:
        x, weight = (
            integers(rng, 2, channels, *window.input),
            draw(rng, channels, channels // groups, *window.kernel),
        )
        grad = integers(rng, 2, channels, *window.output)
        y, x_grad, _ = oracle(x, weight, np.zeros(channels), grad, window, groups)
        for op, source, sums in [(CONV, x, y), (CONV_INPUT_GRAD, grad, x_grad)]:
            operands = [integers(rng, *shape) for shape in epilogue_shapes(sums.shape)]
            node = record(op, source, weight, window=window, groups=groups)
            follower = map_node([expression], [node.output, *operands], sums.shape)
            arrays = dict(zip(node.inputs + follower.inputs[1:], [source, weight, *operands], strict=True))
            fused = [claim for _, claim in claims(engine, node, follower) if claim.epilogue is follower]
            fused = [claim for claim in fused if draw is integers or is_fast_algorithm(claim.algorithm)]
            assert fused
            for claim in fused:
                (found,) = run_claim(engine, claim, arrays, follower.outputs, gap=channels % 2)
                assert_matches(f"{op} {claim.algorithm}", found, formula(sums, *operands), is_exact=draw is integers)


@pytest.mark.parametrize(("kernel", "groups", "size"), [(3, 1, 8), (3, 9, 8), (1, 1, 1), (5, 1, 12)])
def test_a_nan_passes_a_fused_relu_and_stays_in_its_sample(engine, kernel, groups, size):
    x, weight = np.ones((2, 9, size, size), np.float32), np.ones((9, 9 // groups, kernel, kernel), np.float32)
    x[0, :, 0, 0] = np.nan
    node = record(CONV, x, weight, window=slide((size, size), (kernel, kernel)), groups=groups)
    relu = map_node([("max", 0, 0.0)], [node.output], node.output.shape)
    for _, claim in claims(engine, node, relu):
        outputs = (claim.epilogue or node).outputs
        (found,) = run_claim(engine, claim, dict(zip(node.inputs, (x, weight), strict=True)), outputs)
        assert np.isnan(found[0, :, 0, 0]).all() and np.isfinite(found[1]).all(), claim.algorithm


def test_nnpack_says_why_it_declines():
    engine = host_engine()
    node = record(CONV, np.zeros((1, 1, 8, 8)), np.zeros((1, 1, 3, 3)), window=slide((8, 8), (3, 3), (2, 2)), groups=1)
    (nnpack,) = (entry for entry in engine.implementations[CONV] if entry.backend == "nnpack")
    assert nnpack.claims(node, Surroundings()).reason == "needs stride 1, got (2, 2)"
