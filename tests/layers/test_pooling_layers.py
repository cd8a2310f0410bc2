import numpy as np
import pytest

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
