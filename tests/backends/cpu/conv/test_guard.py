"""Winograd, the FFT and split bf16 are as exact and as local as direct convolution."""

from functools import partial

import numpy as np
import pytest

from anyconv.backends.cpu import host_engine
from anyconv.ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from anyconv.ops.window import slide
from backends import guard_cases
from backends.cpu.rig import EPILOGUES, claims, epilogue_shapes, integers, map_node, record, run_claim
from differential import oracles

SIZES = [((2, 19, 13, 14), 21, 3), ((2, 5, 11, 13), 3, 5)]  # the image, the filters and their side
VOLUMES = [((2, 19, 5, 9, 10), 21, 3), ((2, 5, 6, 9, 10), 3, 5)]


def tiled(engine, op, arrays, window, groups=1, backends=("nnpack",)):
    node = record(op, *arrays, window=window, groups=groups)
    values = dict(zip(node.inputs, arrays, strict=True))
    offered = [claim for backend, claim in claims(engine, node) if backend in backends]
    return [(claim.algorithm, *run_claim(engine, claim, values, node.outputs, gap=1)) for claim in offered]


guarded = partial(tiled, backends=("nnpack", "amx"))


def with_sizes(on_images, on_volumes):
    cases = [pytest.param(case, SIZES, id=case) for case in on_images]
    cases += [pytest.param(case, VOLUMES, id=f"volume, {case}") for case in on_volumes]
    return pytest.mark.parametrize(("case", "all_sizes"), cases)


@with_sizes(guard_cases.CONVOLUTIONS, guard_cases.VOLUME_CONVOLUTIONS)
def test_an_output_is_as_accurate_as_its_own_terms_allow(engine, case, all_sizes):
    for op in (CONV, CONV_INPUT_GRAD):
        for sizes in all_sizes:
            guard_cases.check_convolution(partial(guarded, engine), case, op, *sizes)


@with_sizes(guard_cases.WEIGHT_GRADS, guard_cases.VOLUME_WEIGHT_GRADS)
def test_a_weight_gradient_is_as_accurate_as_its_own_terms_allow(engine, case, all_sizes):
    for sizes in all_sizes:
        guard_cases.check_weight_grad(partial(guarded, engine), case, *sizes)


def test_a_filter_of_ones_is_exact_among_ordinary_filters(engine):
    guard_cases.check_one_filter_counts(partial(guarded, engine), (2, 19, 13, 14), 70, 3)


@pytest.mark.parametrize("op", [CONV, CONV_INPUT_GRAD], ids=str)
def test_rounded_weights_with_a_zero_and_dead_channels_keep_the_transform(engine, op):
    guard_cases.check_nearly_dense_weights_keep_the_transform(partial(tiled, engine), op, *SIZES[0])


def test_a_sample_does_not_depend_on_its_neighbours(engine):
    for sizes in SIZES:
        guard_cases.check_neighbours_are_untouched(partial(guarded, engine), *sizes)


def test_a_weight_gradient_judges_no_more_planes_than_an_operand_has(engine):
    rng, window = np.random.default_rng(0), slide((5, 9, 10), (3, 3, 3), (1, 1, 1), (1, 1, 1), (0, 1, 1) * 2)
    x, grad = integers(rng, 1, 8, *window.input), integers(rng, 1, 8, *window.output)
    *_, expected = oracles.convolution(x, np.zeros((8, 8, 3, 3, 3)), np.zeros(8), grad, window, 1)
    for name, found in guarded(engine, CONV_WEIGHT_GRAD, [each.reshape(1, 8, -1, 10) for each in (x, grad)], window):
        np.testing.assert_array_equal(found.reshape(expected.shape), expected, err_msg=name)


def test_a_tap_that_meets_only_padding_has_no_gradient(engine):
    x, grad = np.random.default_rng(0).standard_normal((2, 2, 8, 1, 30), np.float32)
    for name, found in guarded(engine, CONV_WEIGHT_GRAD, (x, grad), slide((1, 30), (3, 3), pads=(1,) * 4)):
        assert found[:, :, 1].all() and not found[:, :, ::2].any(), name


@pytest.mark.parametrize(("expression", "formula"), EPILOGUES)
def test_an_epilogue_is_applied_once_to_what_is_recomputed(engine, expression, formula):
    """The groups have a hole, an outlier and whole weights; the third has ordinary filters too."""
    rng, window = np.random.default_rng(0), slide((11, 14), (3, 3), pads=(1,) * 4)
    x, weight = rng.standard_normal((1, 48, 11, 14), np.float32), rng.standard_normal((210, 16, 3, 3), np.float32)
    x[:, :16, 2:8, 3:9], x[0, 20, 5, 5], weight[-1] = 0, 1e6, integers(rng, 16, 3, 3)
    sums, magnitudes = (
        oracles.convolution(*pair, np.zeros(210), np.zeros((1, 210, 11, 14)), window, 3)[0]
        for pair in [(x, weight), (abs(x), abs(weight))]
    )
    operands = [integers(rng, *shape) for shape in epilogue_shapes(sums.shape)]
    node = record(CONV, x, weight, window=window, groups=3)
    follower = map_node([expression], [node.output, *operands], sums.shape)
    arrays = dict(zip(node.inputs + follower.inputs[1:], [x, weight, *operands], strict=True))
    expected, clean = formula(sums, *operands), np.ones(sums.shape, bool)
    clean[0, 70:140, 4:7, 4:7] = False
    for claim in (claim for backend, claim in claims(engine, node, follower) if backend in ("nnpack", "amx")):
        (found,) = run_claim(engine, claim, arrays, follower.outputs)
        np.testing.assert_array_equal(found[magnitudes == 0], expected[magnitudes == 0], err_msg=claim.algorithm)
        np.testing.assert_allclose(found[clean], expected[clean], rtol=1e-4, atol=2e-3, err_msg=claim.algorithm)


@pytest.mark.parametrize("side", [3, 5])
def test_rectified_data_and_pooled_gradients_keep_the_transform(side):
    """A direct sum does not change with a value that it ignores, but a transform's rounding does."""
    rng, engine = np.random.default_rng(0), host_engine(threads=1)
    window = slide((14, 14), (side, side), pads=(side // 2,) * 4)
    x = np.maximum(rng.standard_normal((1, 32, 14, 14), np.float32), 0)
    grad = rng.standard_normal(x.shape, np.float32) * (rng.random(x.shape) < 0.2)
    weight = rng.standard_normal((32, 32, side, side), np.float32)
    for op, image in [(CONV, x), (CONV_INPUT_GRAD, grad)]:
        nudged = image.copy()
        nudged[..., 6, 6] += 1
        outside = np.ones((14, 14), bool)
        outside[6 - side // 2 : 7 + side // 2, 6 - side // 2 : 7 + side // 2] = False
        before, after = (dict(tiled(engine, op, (each, weight), window)) for each in (image, nudged))
        for name in before.keys() - {"winograd F(2,3)", "winograd F(2,3) shared"}:  # whose tiles mix nothing
            assert (before[name] != after[name])[..., outside].any(), f"{op} {name}"
    nudged = grad.copy()
    nudged[0, :, 6, 6] += 1
    x[0, 0, 6 - side // 2 : 7 + side // 2, 6] = 0
    before, after = (dict(tiled(engine, CONV_WEIGHT_GRAD, (x, each), window)) for each in (grad, nudged))
    for name in before:
        assert (before[name] != after[name])[:, 0, :, side // 2].any(), name


@pytest.mark.parametrize(("filters", "tiles"), [(31, {"F(2,3)"}), (32, {"F(2,3)", "F(4,3)", "F(6,3)"})])
def test_a_layer_whose_few_results_could_all_cancel_gets_only_the_smallest_tile(filters, tiles):
    x, weight = np.ones((1, 40, 3, 3), np.float32), np.ones((filters, 40, 3, 3), np.float32)
    node = record(CONV, x, weight, window=slide((3, 3), (3, 3)), groups=1)
    offered = [claim.algorithm for backend, claim in claims(host_engine(), node) if backend == "nnpack"]
    assert {algorithm.split()[1] for algorithm in offered} == tiles
