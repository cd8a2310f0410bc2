"""Dynamic quantization in a layer's own kernels: the rounding as a prologue, and the range of the results."""

from dataclasses import replace

import numpy as np
import pytest

from anyconv.backends.opencl.engine import OpenCLEngine
from anyconv.backends.opencl.libdnn import gemm, winograd
from anyconv.backends.opencl.libdnn.tiles import PatchTile, StemTile, TensorCoreTile, Tile, WarpgroupTile
from anyconv.backends.opencl.runtime import source
from anyconv.backends.opencl.runtime.tensor_cores import MMA_FP16, MMA_TF32, WGMMA_FP16, WGMMA_TF32
from anyconv.backends.storage_types import FLOAT16
from anyconv.ops.primitives import CONV, MATMUL
from backends.opencl.libdnn.test_convolution_kernels import convolution
from backends.opencl.rig import Rig, limited, map_of, node_of, small_integers

pytestmark = pytest.mark.usefixtures("quick_builds")

WINDOW = (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)
STRIDED = (2, 8, 12, 1, (9, 9), (3, 3), (2, 2), *WINDOW[2:])
POINTWISE = (1, 40, 12, 1, (5, 7), (1, 1), (1, 1), (1, 1), (0, 0, 0, 0))
DEPTHWISE = (2, 36, 36, 36, (5, 7), *WINDOW)
WINOGRAD = (1, 32, 33, 1, (5, 6), *WINDOW)
WHOLE, SLICED = Tile(32, 16, 8, 4, 4, 1, unrolled=False), Tile(16, 16, 8, 4, 4, 1, unrolled=False, slices=2)


def rounding(x):
    """The MAP, its operands and its result. It makes 1 of a zero, so padding must not pass through it."""
    steps = [("mul", (0, 1)), ("round", (4,)), ("constant", (), 1), ("add", (5, 6)), ("max", (7, 2)), ("min", (8, 3))]
    return *map_of([x, *map(np.array, np.float32([1.25, -2, 4]))], steps, [(9,)]), np.clip(np.rint(x * 1.25) + 1, -2, 4)


def with_range(node, y):
    """A residual leaves small results, all positive. So one that is computed past an edge would widen the range."""
    wanted = small_integers(*y.shape, seed=5) + 10
    wanted.flat[[3, -1]] = 5, 15
    epilogue, values = map_of([node.output, np.float32(wanted - y)], [("add", (0, 1))], [(2,)])
    maxima, _ = map_of([epilogue.output], [("neg", (0,))], [(0, "max"), (1, "max")], tuple(range(y.ndim)))
    return [epilogue, maxima], values, wanted


def layer(case, rounds=True, **attrs):
    """A node, all values, the options of its rig, and its image."""
    x = small_integers(*case[:2], *case[4], seed=3)
    leader, operands, steps = rounding(x) if rounds else (None, {}, x)
    node, values, y = convolution(CONV, case, np.float32(steps))
    node = replace(
        node, inputs=(leader.output if rounds else node.inputs[0], *node.inputs[1:]), attrs=node.attrs | attrs
    )
    chain, residual, wanted = with_range(node, y)
    return node, values | operands | residual, {"chain": chain, "leader": leader}, wanted


def fused(engine, node, values, options, algorithm="", **more):
    rig = Rig(engine, values, **options, **more)
    claim = next(claim for claim in rig.claims(node, "libdnn") if claim.algorithm.startswith(algorithm))
    assert (claim.prologue, claim.epilogue) == (options["leader"], options["chain"][-1])
    claim.emit(rig)
    return rig.execute()


def assert_results(results, wanted):
    image, most, negated_least = results
    np.testing.assert_array_equal(image, wanted)
    assert (most.item(), -negated_least.item()) == (15, 5)


@pytest.fixture
def engine(engine):
    return limited(engine, gpu=True)


@pytest.fixture
def plain(engine, monkeypatch):
    monkeypatch.setattr(gemm, "candidates", lambda *problem: [(0.0, WHOLE, 1, 1)])
    monkeypatch.setattr(winograd, "candidates", gemm.candidates)
    return limited(engine, tensor_cores=())


@pytest.mark.parametrize(
    ("case", "tile", "splits", "skew"),
    [(STRIDED, WHOLE, 1, 0), (POINTWISE, SLICED, 1, 0), (STRIDED, WHOLE, 2, 0), (POINTWISE, WHOLE, 1, 1)],
    ids=["im2col", "sliced-K", "split-K", "misaligned"],
)
def test_a_gemm_rounds_its_input_and_takes_its_range(plain, monkeypatch, case, tile, splits, skew):
    monkeypatch.setattr(gemm, "candidates", lambda *problem: [(0.0, tile, splits, 1)])
    node, values, options, wanted = layer(case)
    assert_results(fused(plain, node, values, options, "gemm", skew=skew), wanted)


@pytest.mark.parametrize("skew", [0, 1])
def test_a_matmul_does(plain, skew):
    (leader, operands, steps), weight = rounding(small_integers(2, 9, 12)), small_integers(2, 12, 7)
    node, values = node_of(MATMUL, leader.output, weight)
    chain, residual, wanted = with_range(node, steps @ weight)
    options = {"chain": chain, "leader": leader}
    assert_results(fused(plain, node, values | operands | residual, options, skew=skew), wanted)


def test_a_depthwise_convolution_does(plain):
    node, values, options, wanted = layer(DEPTHWISE)
    assert_results(fused(plain, node, values, options, "depthwise"), wanted)


@pytest.mark.parametrize(
    ("attrs", "skew"), [({"input_grain": 1}, 0), ({}, 0), ({}, 1)], ids=["fast", "direct", "misaligned"]
)
def test_winograd_does(plain, attrs, skew):
    """Whole weights are summed directly, unless the layer is known to be quantized."""
    node, values, options, wanted = layer(WINOGRAD, **attrs)
    assert_results(fused(plain, node, values, options, "winograd", skew=skew), wanted)


@pytest.mark.parametrize(("case", "algorithm"), [(STRIDED, "gemm"), (DEPTHWISE, "depthwise")])
def test_smaller_work_groups_than_were_planned_share_the_slots(plain, monkeypatch, case, algorithm):
    """Also where only the programs that are known to come in parts heed a global offset, as on NVIDIA's GPUs."""
    monkeypatch.setattr(OpenCLEngine, "_group_limit", lambda self, kernel: 4)
    text = source._read("opencl/tensor.cl")
    monkeypatch.setitem(source.texts, "opencl/tensor.cl", text.replace("!defined(INLINE_PTX) || ", ""))
    node, values, options, wanted = layer(case)
    assert_results(fused(plain, node, values, options, algorithm), wanted)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_one_nan_is_the_whole_range(plain, nan):
    node, values, options, _ = layer(POINTWISE)
    values[options["chain"][0].inputs[1]][0, 5, 2, 3] = nan
    _, *maxima = fused(plain, node, values, options)
    assert np.isnan(maxima).all()


def test_a_result_that_overflows_float16_makes_the_range_infinite(plain):
    node, values, options, _ = layer(POINTWISE)
    values[node.inputs[2]][5] = 1e5
    lowered = limited(plain, precision="fp16")
    _, most, negated_least = fused(lowered, node, values, options, image_type=FLOAT16)
    assert (most.item(), -negated_least.item()) == (np.inf, 5)


@pytest.mark.parametrize(
    ("case", "rounds", "tile"),
    [
        ((1, 16, *POINTWISE[2:]), True, TensorCoreTile(32, 32, 16, 4, 8, 1, stages=2, core=MMA_TF32, slices=2)),
        ((1, 16, *POINTWISE[2:]), True, TensorCoreTile(64, 32, 32, 4, 8, 1, stages=2, core=MMA_FP16)),
        ((1, 16, *POINTWISE[2:]), True, WarpgroupTile(64, 64, 32, 4, 8, 1, stages=2, core=WGMMA_TF32[0])),
        ((1, 16, *POINTWISE[2:]), True, WarpgroupTile(128, 32, 64, 4, 8, 1, stages=2, occupancy=1, core=WGMMA_FP16[0])),
        (
            (1, 64, 8, 1, (3, 4), (2, 2), (1, 1), (1, 1), (1, 1, 0, 1)),
            False,
            PatchTile(64, 64, 64, 4, 8, 1, stages=2, core=WGMMA_FP16[1], patches=1),
        ),
        (
            (1, 3, 8, 1, (25, 23), (2, 3), (2, 2), (1, 1), (1, 1, 0, 1)),
            False,
            StemTile(128, 32, 64, 4, 8, 1, stages=2, occupancy=1, is_persistent=True, core=WGMMA_FP16[0], taps=4),
        ),
    ],
    ids=["mma.sync tf32", "mma.sync fp16", "wgmma tf32", "wgmma fp16", "patches", "stem"],
)
def test_tensor_cores_do(engine, on_tensor_cores, case, rounds, tile):
    if engine.limits.tensor_cores and isinstance(tile, PatchTile):
        case = (*case[:5], *WINDOW)  # a GPU's own tiles have more stages, and need a tap for each
    node, values, options, wanted = layer(case, rounds)
    for results in on_tensor_cores(tile.core.name, tile, node, values, **options):
        assert_results(results, wanted)
