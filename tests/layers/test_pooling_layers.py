import numpy as np
import pytest

import anyconv as ac
from torch_oracle import check, normal


def geometry(seed):
    random = np.random.default_rng(seed)
    kernel, stride = (tuple(int(value) for value in random.integers(1, 5, 2)) for _ in range(2))
    padding = tuple(int(random.integers(0, taps // 2 + 1)) for taps in kernel)
    x = normal(1 + seed % 2, int(random.choice([1, 3, 17, 65])), *random.integers(7, 14, 2))
    return (kernel, stride, padding), bool(seed % 3), x


def test_any_max_pooling_matches_pytorch(place):
    for seed in place.cases(16):
        window, ceil_mode, x = geometry(seed)
        check(lambda nn: nn.MaxPool2d(*window, dilation=1 + seed % 2, ceil_mode=ceil_mode), x, place=place)  # noqa: B023


def test_any_average_pooling_matches_pytorch(place):
    for seed in place.cases(16):
        window, ceil_mode, x = geometry(seed)
        check(lambda nn: nn.AvgPool2d(*window, ceil_mode, bool(seed % 2)), x, place=place)  # noqa: B023


@pytest.mark.parametrize("size", [1, (3, 5), (2, 7), (None, 4), 13])
def test_adaptive_average_pooling_matches_pytorch(size):
    check(lambda nn: nn.AdaptiveAvgPool2d(size), normal(2, 5, 9, 10))


def test_one_dimensional_max_pooling_matches_pytorch():
    check(lambda nn: nn.MaxPool1d(3, 2, 1), normal(2, 5, 11))


def test_indices_are_exact_in_an_image_of_more_pixels_than_float32_counts():
    x = np.zeros((1, 1, 4100, 4200), np.float32)
    x[0, 0, 4001, 4001] = 1
    indices = ac.Session(ac.layers.MaxPool2d(2, 2000, return_indices=True)).run(x)[1]
    assert indices[0, 0, 2].tolist() == [4000 * 4200, 4000 * 4200 + 2000, 4001 * 4200 + 4001]
