"""Seeded random problems. A GPU's compiler is quick enough for many; a processor's gets the first few."""

import numpy as np
import pytest

from backends.opencl.rig import map_of, run, small_integers
from backends.opencl.test_convolution_kernels import PASSES, convolution


def seeds(engine, on_processor, on_gpu):
    return [np.random.default_rng(seed) for seed in range(on_gpu if engine.limits.gpu else on_processor)]


def random_case(random):
    def pair(*choices):
        return tuple(int(value) for value in random.choice(choices, 2))

    groups, (in_channels, out_channels) = int(random.choice([1, 1, 2, 8])), pair(1, 1, 3, 4, 17, 32, 68)
    kernel, stride, dilation = pair(1, 1, 2, 3, 5), pair(1, 1, 2, 3, 4), pair(1, 1, 2, 3)
    size = tuple((k - 1) * d + int(random.integers(1, 14)) for k, d in zip(kernel, dilation, strict=True))
    channels = groups * in_channels, groups * out_channels
    return int(random.integers(1, 5)), *channels, groups, size, kernel, stride, dilation, pair(0, 1, 4) + pair(0, 1, 4)


@pytest.mark.parametrize("primitive", PASSES, ids=str)
def test_any_claim_on_any_convolution_is_exact(engine, primitive):
    for random in seeds(engine, 3, 40):
        case = random_case(random)
        node, values, expected = convolution(primitive, case)
        for backend in ("libdnn", "opencl"):
            (result,) = run(engine, node, values, backend, random.choice, skew=int(random.choice([0, 0, 1, 4])))
            np.testing.assert_array_equal(result, expected, f"{backend} {case}")


def test_any_reduction_of_broadcast_operands_in_any_order_is_exact(engine):
    for random in seeds(engine, 6, 60):
        shape = tuple(int(size) for size in random.choice([1, 3, 4, 20, 36], random.integers(1, 5)))
        axes = tuple(axis for axis in range(len(shape)) if random.random() < 0.5) or (0,)
        x, y = small_integers(*shape), small_integers(*(size if random.random() < 0.5 else 1 for size in shape))
        node, values = map_of([x, y], [("mul", (0, 1))], [(2, "sum"), (2, "max"), (2,)], axes)
        orders = {edge: tuple(random.permutation(len(shape)).tolist()) for edge in node.inputs}
        expected = (x * y).sum(axes, keepdims=True), (x * y).max(axes, keepdims=True), x * y
        for result, wanted in zip(run(engine, node, values, orders=orders), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, f"{shape} {axes} {orders}")
