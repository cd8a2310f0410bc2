"""A convolution or a pooling from a seed, as one Problem for each pass. The data are small whole numbers.

Those are computed directly even by the fast algorithms, such as Winograd, which therefore get fractions too.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from anyconv.graph import Node
from anyconv.ops import primitives
from anyconv.ops.window import slide, stacked
from backends.cpu.rig import EPILOGUES, assert_matches, epilogue_shapes, fractions, integers, map_node, record
from differential import oracles

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65)
MOST_MULTIPLICATIONS = 2_000_000
MOST_WEIGHTS = 60_000


@dataclass(frozen=True)
class Problem:
    node: Node
    arrays: dict  # for the node's inputs and the follower's, by Edge
    expected: np.ndarray  # the node's output
    gap: int  # how many foreign channels lie between an image's pixels
    follower: Node | None = None  # a MAP that a claim may absorb
    followed: np.ndarray | None = None  # its output
    is_exact: bool = True  # if not, it is for those alone

    def __str__(self):
        shapes = [edge.shape for edge in self.node.inputs]
        return f"{self.node.op} of {shapes}, {self.node.attrs}, gap {self.gap}{', followed' * bool(self.follower)}"

    def check(self, claim, found):
        expected = self.followed if claim.epilogue else self.expected
        is_mean = self.node.op in (primitives.AVG_POOL, primitives.AVG_POOL_GRAD)  # whose divisions round
        if found.dtype == np.float16:
            assert_fp16(found, expected, is_exact=not is_mean and self.is_exact)
        elif found.dtype == bfloat16:
            assert_bf16(found, expected, self.expected, is_exact=not is_mean)
        elif is_mean:
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=2e-6)
        else:
            assert_matches(claim.algorithm, found, expected, self.expected, self.is_exact)


def assert_fp16(found, expected, is_exact=True):
    """Storing rounds once. Where the value was rounded before, it may end as the next fp16 value."""
    with np.errstate(over="ignore"):
        rounded = expected.astype(np.float16).astype(float)
    np.testing.assert_allclose(found.astype(float), rounded, *((0, 0) if is_exact else (2**-10, 2e-3)))


def assert_bf16(found, expected, sums, is_exact=True):
    """Storing rounds once. An epilogue's program reads what was stored, which is exact for whole numbers up to 256."""
    is_rounded_once = is_exact and (expected is sums or abs(sums) <= 240)
    with np.errstate(invalid="ignore"):
        slack = np.where(is_rounded_once, 0, 2**-6 * np.nan_to_num(abs(expected) + abs(sums) + 1))
        found, rounded = found.astype(float), expected.astype(np.float32).astype(bfloat16).astype(float)
        np.testing.assert_array_equal(np.where(abs(found - rounded) <= slack, rounded, found), rounded)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def _window(rng, kernel, stride=(1, 1), dilation=(1, 1), ceil_mode=False):
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    pads = pick(rng, [0] * 4, [span // 2 for span in spans] * 2, rng.integers(0, 5, 4).tolist())
    room = [pick(rng, 0, 1, *rng.integers(0, [8, 16, 16, 40]).tolist()) for _ in spans]
    size = [max(spans[axis] - pads[axis] - pads[axis + 2], 1) + room[axis] for axis in (0, 1)]
    return slide(size, kernel, stride, dilation, pads, ceil_mode=ceil_mode)


def _any_window(rng, ceil_mode=False):
    dilation = [pick(rng, 1, 1, 1, 2, 3, 5) for _ in range(2)]
    return _window(rng, rng.integers(1, 6, 2).tolist(), rng.integers(1, 5, 2).tolist(), dilation, ceil_mode)


def _usual_window(rng, ceil_mode=False):
    return _window(rng, [pick(rng, 2, 3, 3, 3, 5, 7)] * 2, [pick(rng, 1, 2)] * 2, ceil_mode=ceil_mode)


def _pointwise_window(rng):
    return slide(pick(rng, (1, 1), (1, 2), *rng.integers(1, 20, (3, 2)).tolist()), (1, 1), [pick(rng, 1, 1, 2)] * 2)


def _winograd_window(rng):
    return _window(rng, (3, 3))


def _large_window(rng):
    return _window(rng, [pick(rng, 1, 4, 5, 5, 7, 7, 9, 11, 17) for _ in range(2)])


def _channels(rng):
    """Groups, and the input and output channels of each."""
    some, narrow = [pick(rng, *CHANNELS) for _ in range(2)], pick(rng, 2, 4, 8, 16)
    return pick(
        rng,
        *[(1, *some)] * 5,
        (1, some[0], pick(rng, 1, 2, 3)),
        (1, *pick(rng, (some[0], 130), (270, some[0]), (1100, some[0]))),
        *[(some[0], 1, 1)] * 2,
        (some[0], 1, pick(rng, 2, 3)),
        (pick(rng, 2, 3, 5, 9), narrow, narrow),
        (pick(rng, 2, 3), *some),
    )


def _in_any_order(rng, array):
    """Now and then the axes lie in another order, which a kernel that takes any layout then meets."""
    order = rng.permutation(array.ndim) if rng.random() < 0.3 else np.arange(array.ndim)
    return array.transpose(order).copy().transpose(np.argsort(order))


def _problem(rng, op, arrays, expected, **attrs):
    *arrays, expected = (
        x.reshape(*x.shape[:2], *stacked(x.shape[2:])) if x.ndim == 5 else x for x in (*arrays, expected)
    )
    node = record(op, *arrays, **attrs)
    laid = [_in_any_order(rng, array) for array in arrays]
    return Problem(node, dict(zip(node.inputs, laid, strict=True)), expected, pick(rng, 0, 0, 1, 3, 4))


def _perhaps_followed(form, rng, problem):
    if form.random() < 0.5:
        return problem
    (expression, formula), sums = pick(form, *EPILOGUES), problem.expected
    operands = [integers(rng, *shape) for shape in epilogue_shapes(sums.shape)]
    follower = map_node([expression], [problem.node.output, *operands], sums.shape)
    arrays = problem.arrays | dict(zip(follower.inputs[1:], operands, strict=True))
    return replace(problem, arrays=arrays, follower=follower, followed=formula(sums, *operands))


def convolution_passes(form, rng, window, batch, groups, inputs, outputs, draw=integers):
    """`rng` draws the numbers, and `form` all else. So equal forms give equal OpenCL programs, at any size."""
    x = draw(rng, batch, groups * inputs, *window.input)
    grad = draw(rng, batch, groups * outputs, *window.output)
    weight, bias = draw(rng, groups * outputs, inputs, *window.kernel), integers(rng, groups * outputs)
    has_bias = pick(form, False, True)
    y, x_grad, weight_grad = oracles.convolution(x, weight, bias * has_bias, grad, window, groups)
    problem = partial(_problem, form, window=window, groups=groups)
    return [
        _perhaps_followed(form, rng, problem(primitives.CONV, [x, weight, bias][: 2 + has_bias], y)),
        _perhaps_followed(form, rng, problem(primitives.CONV_INPUT_GRAD, [grad, weight], x_grad)),
        problem(primitives.CONV_WEIGHT_GRAD, [x, grad], weight_grad),
    ]


def fractional_passes(form, rng, window, *sizes):
    if window.is_strided or window.is_dilated:
        return []
    return [replace(each, is_exact=False) for each in convolution_passes(form, rng, window, *sizes, fractions)]


def pooling_passes(form, rng, window, batch, channels):
    x, grad = integers(rng, batch, channels, *window.input), integers(rng, batch, channels, *window.output)
    if form.random() < 0.5:
        x[rng.random(x.shape) < 0.04], x[x == -3] = np.nan, -np.inf
        y, x_grad = oracles.max_pool(x, grad, window)
        return [
            _problem(form, primitives.MAX_POOL, [x], y, window=window),
            _problem(form, primitives.MAX_POOL_GRAD, [x, grad], x_grad, window=window),
        ]
    attrs = {"window": window, "count_pads": pick(form, False, True)}
    y, x_grad = oracles.average_pool(x, grad, **attrs)
    return [
        _problem(form, primitives.AVG_POOL, [x], y, **attrs),
        _problem(form, primitives.AVG_POOL_GRAD, [grad], x_grad, **attrs),
    ]


def _with_depth(rng, plane, ceil_mode=False):
    """A window over volumes. Where the planes suit Winograd or the FFT, its depth often does too."""
    kernel, is_dense = pick(rng, 1, 2, 3, 3, 4), not (plane.is_strided or plane.is_dilated) and rng.random() < 0.8
    stride, dilation = (1, 1) if is_dense else (pick(rng, 1, 2, 2, 3, kernel), pick(rng, 1, 1, 2))
    front, back = pick(rng, (0, 0), (kernel // 2,) * 2, rng.integers(0, 4, 2).tolist())
    depth = max((kernel - 1) * dilation + 1 - front - back, 1) + pick(rng, 0, 1, 2, 3, 5, 11)
    geometry = zip(
        (depth, kernel, stride, dilation), (plane.input, plane.kernel, plane.stride, plane.dilation), strict=True
    )
    pads = (front, *plane.pad_begin, back, *plane.pad_end)
    return slide(*((first, *rest) for first, rest in geometry), pads, ceil_mode=ceil_mode)


def convolution_sizes(rng, has_depth=False):
    """A window, a batch, and groups with their input and output channels."""
    draw = pick(rng, _any_window, _any_window, _usual_window, _pointwise_window, _winograd_window, _large_window)
    while True:
        window, batch, (groups, inputs, outputs) = draw(rng), pick(rng, 1, 1, 2, 3), _channels(rng)
        window = _with_depth(rng, window) if has_depth else window
        weights = groups * inputs * outputs * window.taps
        if weights <= MOST_WEIGHTS and batch * math.prod(window.output) * weights <= MOST_MULTIPLICATIONS:
            return window, batch, groups, inputs, outputs


def pooling_sizes(rng, has_depth=False):
    """A window, a batch and channels."""
    window = pick(rng, _any_window, _usual_window)(rng, ceil_mode=pick(rng, False, True))
    if rng.random() < 0.2:  # windows that abut, with or without pixels left over
        window = slide((rng.integers(1, 6, 2) * window.kernel + rng.integers(0, 2, 2)).tolist(), *[window.kernel] * 2)
    window = _with_depth(rng, window, pick(rng, False, True)) if has_depth else window
    return window, pick(rng, 1, 2, 3), pick(rng, *CHANNELS)


def random_problems(rng):
    is_pooling, has_depth = rng.random(2) < 0.25
    if is_pooling:
        return pooling_passes(rng, rng, *pooling_sizes(rng, has_depth))
    sizes = convolution_sizes(rng, has_depth)
    return convolution_passes(rng, rng, *sizes) + fractional_passes(rng, rng, *sizes)
