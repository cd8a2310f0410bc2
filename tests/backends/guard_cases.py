"""Data on which a transform alone goes wrong, and what direct convolution makes of it, for every backend's guard.

`compute(op, arrays, window)` gives (name, result) for each algorithm under test. Images are padded to keep their size.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from anyconv.ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from anyconv.ops.window import slide


def _window(shape, side):
    rank = len(shape) - 2
    return slide(shape[2:], (side,) * rank, (1,) * rank, (1,) * rank, (side // 2,) * 2 * rank)


def _patches(x, side):
    """By sample, channel, position and tap."""
    rank = x.ndim - 2
    padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(side // 2,) * 2] * rank)
    return sliding_window_view(padded, (side,) * rank, range(2, x.ndim)).reshape(*x.shape[:2], -1, side**rank)


def _flat(array):
    return array.astype(float).reshape(*array.shape[:2], -1)


def _stacked(array):
    return np.ascontiguousarray(array).reshape(*array.shape[:2], -1, array.shape[-1])


def _convolve(x, weight):
    sums = np.einsum("ncpt,kct->nkp", _patches(x, weight.shape[-1]), _flat(weight), optimize=True)
    return sums.reshape(*sums.shape[:2], -1, x.shape[-1])


def _weight_grad(x, grad, side):
    sums = np.einsum("ncpt,nkp->kct", _patches(x, side), _flat(grad), optimize=True)
    return sums.reshape(*sums.shape[:2], -1, side)


def _set(index, value):
    def change(array):
        array[index] = value

    return change


def _set_tap(kernels, row, column, value):
    def change(weight):
        weight[(*kernels, row, column) if weight.shape[-1] > 1 else kernels] = value

    return change


def _hole(x):
    x[0, :, 1:7, 3:9] = 0


def _mask(x):
    x[...] = x > 0
    _hole(x)


def _whole(array):
    array[...] = np.round(3 * array)


def _sparse_squares(x):
    x[...] = np.where(x > 2.5, x * x, 0)


def _absolute(array):
    np.abs(array, out=array)


def _rectified(array):
    np.maximum(array, 0, out=array)


def _scaled(index, factor):
    def change(array):
        array[index] *= np.float32(factor)

    return change


def _two_blocks(weight):
    filters, channels = np.indices(weight.shape[:2])
    weight[filters % 2 != channels % 2] = 0


def _pruned(fraction, factor=0):
    def change(weight):
        weight[np.random.default_rng(2).random(weight.shape) < fraction] *= np.float32(factor)

    return change


def _centre_only(factor):
    def change(weight):
        centre = weight.shape[-1] // 2
        weight[:, 2] *= np.float32(factor)
        weight[:, 2, centre, centre] = 1.1

    return change


def _ignored_quarter(weight):
    weight[: len(weight) // 2, : weight.shape[1] // 4] = 0


_OUTLIER = _set((0, 2, 5, 5), 1e10)
_ALL, _PIXEL, _CORNER = slice(None), (0, slice(None), 4, 6), (0, slice(None), -1, -1)

# What to do to normal images and weights, and whether the result must be exact.
CONVOLUTIONS = {
    "counts of a mask": ([_mask], [_set(..., 1)], True),
    "whole numbers": ([_whole], [_whole], True),
    "whole numbers over 1024": ([_whole], [_whole, _scaled(..., 2**-10)], True),
    "a hole": ([_hole], [], False),
    "a faint region": ([_scaled((0, _ALL, slice(5)), 1e-6)], [], False),
    "squares and positive weights": ([_sparse_squares], [_absolute], False),
    "NaN in a pixel": ([_set(_PIXEL, np.nan)], [], False),
    "infinity in one channel": ([_set((0, -1, 4, 6), np.inf)], [], False),
    "the lowest float in a corner": ([_set(_CORNER, -3.4e38)], [_scaled(..., 1e-3)], False),
    "1e20 in one channel": ([_set((0, 2, 5, 5), 1e20)], [], False),
    "-9999 in a pixel": ([_set(_PIXEL, -9999)], [], False),
    "huge inputs and tiny weights": ([_scaled(..., 5e37)], [_scaled(..., 1e-30)], False),
    "tiny inputs and huge weights": ([_scaled(..., 1e-30)], [_scaled(..., 5e37)], False),
    "an outlier beside a channel of another scale": (
        [_scaled((_ALL, 0), 1e6), _set((0, 1, 4, 6), 1e6)],
        [_scaled((_ALL, 0), 1e-6)],
        False,
    ),
    "a hole in the channels that a filter reads": ([lambda x: _hole(x[:, ::2])], [_two_blocks], False),
    "a causal mask": ([_set((0, _ALL, slice(5)), 0)], [_set((..., -1, _ALL), 0)], False),
    "an outlier among the weights": ([_rectified], [_set_tap((1, 2), 0, 1, 1e8)], False),
    "NaN among the weights": ([], [_set_tap((1, 2), 1, 1, np.nan)], False),
    "an outlier that meets pruned weights": ([_set((0, 2, 5, 5), 1e20)], [_set_tap((_ALL, 2), 1, 1, 0)], False),
    "an outlier and half of the weights pruned": ([_OUTLIER], [_pruned(0.5)], False),
    "65535 and a few weights pruned": ([_set((0, 2, 5, 5), 65535)], [_pruned(0.02)], False),
    "an outlier and half of the weights negligible": ([_OUTLIER], [_pruned(0.5, 1e-7)], False),
    "an outlier that meets one zero": ([_OUTLIER], [_set_tap((1, 2), 0, 1, 0)], False),
    "an outlier in a channel read at the centre": ([_OUTLIER], [_centre_only(0)], False),
    "an outlier in a channel negligible off the centre": ([_OUTLIER], [_centre_only(1e-8)], False),
    "a hole in all but the channels that some ignore": (
        [lambda x: _hole(x[:, x.shape[1] // 4 :])],
        [_ignored_quarter],
        False,
    ),
    "a filter of zeros": ([_set(_PIXEL, 1e6)], [_set(1, 0)], False),
}

# The same for images and the gradients of outputs.
WEIGHT_GRADS = {
    "counts of a mask": ([_mask], [_set(..., 1)], True),
    "whole numbers": ([_whole], [_whole], True),
    "squares": ([_sparse_squares], [_sparse_squares], False),
    "no-data marks under a masked loss": ([_set((0, _ALL, 4, 6), -9999e3)], [_hole], False),
    "an outlier in one input channel": ([_set((0, 2, 5, 5), 1e20)], [_rectified], False),
    "an outlier in the gradient": ([_rectified], [_set(_PIXEL, 1e7)], False),
    "NaN in a corner": ([_set((0, 1, -1, -1), np.nan)], [], False),
    "huge inputs and tiny gradients": ([_scaled(..., 5e37)], [_scaled(..., 1e-30)], False),
    "operands that never meet": ([_set((..., slice(2, None)), 0)], [_set((..., slice(7)), 0)], False),
}

_PLANE, _VOXEL = (0, _ALL, 1), (0, _ALL, 1, 4, 6)

# A tile of a volume reads several planes, which may differ in what they allow.
VOLUME_CONVOLUTIONS = {
    "counts of a mask": ([lambda x: np.greater(x, 0, out=x)], [_set(..., 1)], True),
    "whole numbers": ([_whole], [_whole], True),
    "a hole through some planes": ([_set((0, _ALL, slice(3), slice(1, 7), slice(3, 9)), 0)], [], False),
    "empty planes": ([_set((0, _ALL, slice(1, None)), 0)], [], False),
    "a hole beside empty planes": ([_set((0, _ALL, slice(None, None, 2)), 0), lambda x: _hole(x[:, :, 1])], [], False),
    "a hole beside faint planes": ([_scaled((0, _ALL, slice(0, 3, 2)), 1e-6), lambda x: _hole(x[:, :, 1])], [], False),
    "a loud plane": ([_scaled(_PLANE, 1e12)], [], False),
    "squares and positive weights": ([_sparse_squares], [_absolute], False),
    "NaN in a voxel": ([_set(_VOXEL, np.nan)], [], False),
    "NaN in a sample's last plane": ([_set((0, _ALL, -1), np.nan)], [], False),
    "infinity in a sample's first plane": ([_set((1, -1, 0, 4, 6), np.inf)], [], False),
    "1e20 in one channel": ([_set((0, 2, 1, 5, 5), 1e20)], [], False),
    "-9999 in a voxel": ([_set(_VOXEL, -9999)], [], False),
    "a loud plane and a kernel that is causal in depth": ([_scaled(_PLANE, 1e12)], [_set((_ALL, _ALL, -1), 0)], False),
    "a hole in the only plane that a kernel reads": (
        [lambda x: _hole(x[:, :, 1])],
        [_set((_ALL, _ALL, slice(1, None)), 0)],
        False,
    ),
    "a hole beside planes with negligible weights": (
        [lambda x: _hole(x[:, :, 1])],
        [_scaled((_ALL, _ALL, slice(1, None)), 1e-7)],
        False,
    ),
    "an outlier and half of the weights pruned": ([_set((0, 2, 1, 5, 5), 1e10)], [_pruned(0.5)], False),
    "an outlier that meets one zero": ([_set((0, 2, 1, 5, 5), 1e10)], [_set((1, 2, 2, 0, 1), 0)], False),
    "an outlier among the weights": ([_rectified], [_set((1, 2, 2, 0, 1), 1e8)], False),
}

VOLUME_WEIGHT_GRADS = {
    "whole numbers": ([_whole], [_whole], True),
    "no-data marks under a masked loss": (
        [_set(_VOXEL, -9999e3)],
        [_set((0, ..., slice(1, 7), slice(3, 9)), 0)],
        False,
    ),
    "a loud plane that no gradient meets": (
        [_scaled((0, _ALL, -1), 1e12)],
        [_set((0, _ALL, slice(-3, None)), 0)],
        False,
    ),
    "an outlier in one input channel": ([_set((0, 2, 1, 5, 5), 1e20)], [_rectified], False),
    "an outlier in the gradient": ([_rectified], [_set(_VOXEL, 1e7)], False),
    "NaN in a corner": ([_set((0, 1, -1, -1, -1), np.nan)], [], False),
    "operands in distant planes": ([_set((_ALL, _ALL, slice(1, None)), 0)], [_set((_ALL, _ALL, slice(3)), 0)], False),
}


def _draw(seed, shape, changes):
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    for change in changes:
        change(array)
    return array


def _compare(case, results, expected, magnitudes, is_exact):
    """Each error is bounded by the magnitudes of the result's own terms, so where those are zero it is too."""
    assert results
    finite = np.isfinite(expected)
    for name, found in results:
        np.testing.assert_array_equal(found[~finite], expected[~finite], err_msg=f"{name}: {case}")
        errors = np.abs(found[finite] - expected[finite])
        assert (errors <= (0 if is_exact else 2e-5) * magnitudes[finite]).all(), f"{name}: {case}"


def check_convolution(compute, case, op, shape, filters, side):
    on_image, on_weight, is_exact = (CONVOLUTIONS if len(shape) == 4 else VOLUME_CONVOLUTIONS)[case]
    taps = tuple(range(2, len(shape)))
    x, weight = _draw(0, shape, on_image), _draw(1, (filters, shape[1], *[side] * len(taps)), on_weight)
    given = np.flip(weight.swapaxes(0, 1), taps) if op is CONV_INPUT_GRAD else weight
    results = compute(op, (_stacked(x), _stacked(given)), _window(shape, side))
    # A transform rounds a weight that happens to be small as it does the rest of its kernel.
    sizes = np.maximum(abs(weight), np.median(abs(weight), (-2, -1), keepdims=True)) * (weight != 0)
    if "negligible" in case:
        sizes = abs(weight)
    _compare(case, results, _convolve(x, weight), _convolve(abs(x), sizes), is_exact)


def check_weight_grad(compute, case, shape, filters, side):
    on_image, on_grad, is_exact = (WEIGHT_GRADS if len(shape) == 4 else VOLUME_WEIGHT_GRADS)[case]
    x, grad = _draw(0, shape, on_image), _draw(1, (shape[0], filters, *shape[2:]), on_grad)
    results = compute(CONV_WEIGHT_GRAD, (_stacked(x), _stacked(grad)), _window(shape, side))
    _compare(case, results, _weight_grad(x, grad, side), _weight_grad(abs(x), abs(grad), side), is_exact)


def check_one_filter_counts(compute, shape, filters, side):
    """A filter of ones among ordinary ones."""
    x, weight = _draw(0, shape, [_mask]), _draw(1, (filters, shape[1], side, side), [_set(-1, 1)])
    results = compute(CONV, (x, weight), _window(shape, side))
    expected, magnitudes = _convolve(x, weight), _convolve(x, abs(weight))
    _compare("all filters", results, expected, magnitudes, False)
    _compare("counts", [(name, found[:, -1]) for name, found in results], expected[:, -1], magnitudes[:, -1], True)


def check_nearly_dense_weights_keep_the_transform(compute, op, shape, filters, side):
    """A direct sum does not change with a value that it ignores, but a transform's rounding does."""
    x = _draw(0, shape, [_rectified])
    weight = _draw(1, (filters, shape[1], side, side), [_set((1, 2, 0, 1), 0), _set((_ALL, 3), 0), _set(2, 0)])
    weight = weight.astype(np.float16).astype(np.float32)
    given = weight.transpose(1, 0, 2, 3).copy() if op is CONV_INPUT_GRAD else weight
    window, nudged = _window(shape, side), x.copy()
    nudged[..., 2, 2] += 1
    outside = np.ones(shape[2:], bool)
    outside[2 - side // 2 : 3 + side // 2, 2 - side // 2 : 3 + side // 2] = False
    before, after = (dict(compute(op, (each, given), window)) for each in (x, nudged))
    for name in before:
        if "F(2,3)" not in name:  # whose tiles mix nothing
            assert (before[name] != after[name])[:, :2, outside].any((0, 2)).all(), name


def check_neighbours_are_untouched(compute, shape, filters, side):
    """A sample's bits do not depend on whether the guard refuses another's tiles."""
    x, weight = _draw(0, shape, []), _draw(1, (filters, shape[1], side, side), [])
    window = _window(shape, side)
    before = compute(CONV, (x, weight), window)
    x[0, :, ::3, ::3] = np.nan
    for (name, old), (_, new) in zip(before, compute(CONV, (x, weight), window), strict=True):
        np.testing.assert_array_equal(new[1:], old[1:], err_msg=name)
