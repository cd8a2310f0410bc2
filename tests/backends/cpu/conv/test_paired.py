"""Winograd's inner product is nearly as accurate as a direct sum, on any processor's kernels."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import anyconv as ac
from anyconv.backends.cpu import host_engine
from anyconv.ops.primitives import CONV
from anyconv.ops.window import slide
from backends import guard_cases
from backends.cpu.rig import claims, record, run_claim
from placements import HostWith

SIZES = [((2, 115, 9, 10), 70, 1), ((2, 1200, 7, 9), 19, 1)]  # the image, the filters and their side


def run(engine, op, arrays, window, algorithm="paired gemm"):
    node = record(op, *arrays, window=window, groups=1)
    (claim,) = (claim for _, claim in claims(engine, node) if claim.algorithm == algorithm)
    return [(algorithm, *run_claim(engine, claim, dict(zip(node.inputs, arrays, strict=True)), node.outputs, gap=1))]


def multiply(engine, weight, x, algorithm="paired gemm"):
    """Filters by channels, times channels by pixels."""
    arrays = x[None, :, None].astype(np.float32), weight[..., None, None].astype(np.float32)
    return run(engine, CONV, arrays, slide((1, x.shape[1]), (1, 1)), algorithm)[0][1][0, :, 0]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def worst_error(found, weight, x):
    """Relative to the L2 norm of each output's own terms."""
    weight, x = weight.astype(float), x.astype(float)
    return (abs(found - weight @ x) / np.sqrt(weight**2 @ x**2)).max()


def is_paired(engine, weight, x):
    """For each filter, whether it rounds otherwise than a direct sum."""
    return (multiply(engine, weight, x) != multiply(engine, weight, x, "gemm")).any(1)


@pytest.mark.parametrize("case", guard_cases.CONVOLUTIONS)
def test_an_output_is_as_accurate_as_its_own_terms_allow(engine, case):
    for sizes in SIZES:
        guard_cases.check_convolution(partial(run, engine), case, CONV, *sizes)


def test_a_filter_of_ones_is_exact_among_ordinary_filters(engine):
    guard_cases.check_one_filter_counts(partial(run, engine), *SIZES[0])


def test_a_sample_does_not_depend_on_its_neighbours(engine):
    guard_cases.check_neighbours_are_untouched(partial(run, engine), *SIZES[0])


SCALES = np.logspace(-28, 33, 62, dtype=np.float32)
INPUTS = {
    "normal": lambda x: x,
    "rectified": lambda x: np.maximum(x, 0),
    "far from zero": lambda x: x + 100,
    "alternating": lambda x: x + np.resize([100, -100], (len(x), 1)),
    "sparse": lambda x: x * (abs(x) > 2),
    "heavy-tailed": lambda x: x**5,
    "each pixel on its own scale": lambda x: x * SCALES,
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_output_is_well_within_the_bound(engine, kind):
    weight, x = normal(0, 70, 500), INPUTS[kind](normal(1, 500, len(SCALES))).astype(np.float32)
    assert worst_error(multiply(engine, weight, x), weight, x) < 1e-5  # a direct sum's is up to 2.3e-6
    assert is_paired(engine, weight, x).all()


def test_channels_and_filters_may_each_have_their_own_scale(engine):
    channels, filters = 10 ** (2 * normal(2, 200)), 10 ** (2 * normal(3, 70, 1))
    weight, x = normal(0, 70, 200) * channels * filters, normal(1, 200, 30) / channels[:, None]
    for each in weight, weight / abs(weight).max():  # large weights are summed directly
        assert worst_error(multiply(engine, each, x), each, x) < 1e-5


@pytest.mark.parametrize("factor", [30, 1e4, 1e10])
def test_tiny_inputs_count_beside_a_channel_of_large_weights(engine, factor):
    weight, x = normal(0, 70, 200), normal(1, 200, 30) * np.float32(1e-27)
    weight[:, 0] *= factor
    x[0] = 0
    assert worst_error(multiply(engine, weight, x), weight, x) < 1e-5


@pytest.mark.parametrize("value", [1e4, 1e30])
def test_an_outlier_in_any_channel_is_multiplied_by_its_own_weight(engine, value):
    weight, x = normal(0, 70, 115), normal(1, 115, 115)
    np.fill_diagonal(x, value)
    assert worst_error(multiply(engine, weight, x), weight, x) < 2e-5


@pytest.mark.parametrize("factor", [1e-1, 3e-2, 1e-2, 1e-3, 1e-6])
@pytest.mark.parametrize("channels", [16, 32, 64])
def test_a_block_of_large_inputs_does_not_drown_the_filters_that_barely_read_it(engine, channels, factor):
    weight, x = normal(0, 128, 384), normal(1, 384, 30)
    weight[:64, :channels] *= factor
    x[:channels] /= factor
    assert worst_error(multiply(engine, weight, x), weight, x) < 2e-5


def test_a_pair_of_outliers_does_not_drown_a_filter_that_barely_reads_it(engine):
    weight, x, pair = normal(0, 70, 384), normal(1, 384, 30), [0, engine.costs.lanes]
    weight[0, pair], x[pair] = 1e-6, 1e6
    assert worst_error(multiply(engine, weight, x)[:1], weight[:1], x) < 2e-5


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_gives_what_a_direct_sum_gives(engine, value):
    weight, x = normal(0, 70, 1100), normal(1, 1100, 100)
    weight[:, 22], weight[3] = 0, 0
    x[np.arange(0, 1100, 22), np.arange(0, 100, 2)] = value
    np.testing.assert_allclose(multiply(engine, weight, x), multiply(engine, weight, x, "gemm"), atol=1e-3)


def test_dead_channels_and_filters_keep_the_pairing(engine):
    weight, x = normal(0, 70, 200).astype(np.float16).astype(np.float32), normal(1, 200, 30)
    weight[:, ::3], weight[5], x[3] = 0, 0, 1e30
    assert list(np.flatnonzero(~is_paired(engine, weight, x))) == [5]
    assert worst_error(np.delete(multiply(engine, weight, x), 5, 0), np.delete(weight, 5, 0), x) < 1e-5


def test_a_pruned_filter_takes_only_its_own_panel_to_the_direct_sum(engine):
    weight, x = normal(0, 130, 115), normal(1, 115, 30)
    weight[0, 7] = 0
    assert list(np.flatnonzero(~is_paired(engine, weight, x))) == list(range(engine.costs.gemm.nr))


def test_equal_filters_give_equal_bits(engine):
    found = multiply(engine, np.tile(normal(0, 1, 115), (70, 1)), normal(1, 115, 30))
    assert (found == found[0]).all()


@pytest.mark.parametrize(("speed_up", "expected"), [(1.35, "paired gemm"), (0.75, "gemm")])
def test_it_is_the_default_where_the_core_has_adders_to_spare(monkeypatch, speed_up, expected):
    isa = host_engine().costs.gemm.instruction_set.name  # without AMX
    costs = host_engine(threads=2, isa=isa).costs
    monkeypatch.setattr(costs, "core", replace(costs.core, paired_speed_ups={costs.gemm.name: speed_up}))
    model = ac.Sequential(ac.layers.Conv2d(240, 256, 1), ac.layers.Flatten(2), ac.layers.Linear(196, 300))
    session, x = ac.Session(model, HostWith(isa), threads=2), normal(0, 1, 240, 14, 14)
    assert [row.algorithm for row in session.explain(x) if row.op in ("conv", "matmul")] == [expected] * 2
    np.testing.assert_allclose(session.run(x), ac.Session(model, backend="tinycnn").run(x), atol=1e-5)
