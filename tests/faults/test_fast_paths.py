"""Shapes that lie just beside a fast path, or at the edge of a vector, a tile or a 32-bit offset."""

import numpy as np
import pytest
import torch

import anyconv as ac
from placements import BACKENDS
from torch_oracle import assert_close, check, normal


def test_a_channel_multiplier_is_not_mistaken_for_depthwise(place):
    check(lambda nn: nn.Conv2d(17, 34, 3, groups=17), normal(2, 17, 6, 5), place=place)


def test_a_depthwise_convolution_honours_its_dilation(place):
    check(lambda nn: nn.Conv2d(17, 17, 3, groups=17, dilation=2, padding=2), normal(2, 17, 6, 5), place=place)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 17), (3, 65), (17, 1), (65, 3)])
def test_no_tail_of_a_vector_or_a_tile_is_read_or_written(place, inputs, outputs):
    def build(nn):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.AvgPool2d(3, 1, 1))

    for image in ((1, 1), (5, 1)):
        check(build, normal(2, inputs, *image), place=place)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_gradients_reach_the_input_through_same_padding(place):
    check(lambda nn: nn.Conv2d(3, 5, (4, 2), padding="same", dilation=(1, 3)), normal(2, 3, 7, 6), place=place)


@pytest.mark.parametrize("place", BACKENDS, ids=lambda place: place.name)
def test_a_tensor_of_more_than_2_gib_gives_right_values_or_a_refusal(place):
    """Channels-last zeros cost no memory until they are written. Only the last rows are, beyond byte 2**31."""
    kernel, stride = (3, 1) if place.backend == "nnpack" else (1, 12)
    conv = ac.layers.Conv2d(256, 1, kernel, stride, bias=False)

    class ChannelsLast(ac.Layer):
        def __init__(self):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            return self.conv(x.permute(0, 3, 1, 2))

    x = np.zeros((1, 2064, 1024, 256), np.float32)
    x[:, -12:, :40] = normal(12, 40, 256)
    assert x[:, :-12].nbytes > 2**31
    try:
        found = place.session(ChannelsLast()).run(x)
    except ac.DeviceError as error:
        assert "bytes" in str(error)
        pytest.skip(f"this machine has too little memory: {error}")
    windows = np.lib.stride_tricks.sliding_window_view(x[0, -24:], conv.kernel_size, (0, 1))
    expected = np.tensordot(windows[::stride, ::stride].astype(float), conv.weight.data[0], 3)
    assert_close(found[0, 0, -len(expected) :], expected)
    assert not found[0, 0, : -len(expected)].any()


def convolved(place, weight, x, finish=lambda y: y):
    """A convolution that keeps the image's size, and the work that follows it. Large enough for Winograd to win."""
    conv = ac.layers.Conv2d(weight.shape[1], len(weight), weight.shape[2:], padding="same", bias=False)
    conv.load_state_dict({"weight": weight})

    class Model(ac.Layer):
        def __init__(self):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            return finish(self.conv(x))

    return place.session(Model()).run(x)


def by_torch(weight, x):
    return torch.nn.functional.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding="same").numpy()


def test_a_convolved_mask_has_exact_holes_and_counts(place):
    mask, ones = np.ones((1, 64, 24, 24), np.float32), np.ones((64, 64, 3, 3), np.float32)
    mask[..., 5:16, 3:19] = 0
    counts = by_torch(ones, mask)
    np.testing.assert_array_equal(convolved(place, ones, mask), counts)
    np.testing.assert_array_equal(convolved(place, ones, mask, lambda y: y == 0), counts == 0)


@pytest.mark.parametrize("side", [3, 7])
def test_a_local_norm_has_no_negative_square(place, side):
    squares, weight = normal(1, 32, 24, 24) ** 2, abs(normal(32, 32, side, side))
    squares[..., 5:16, 3:19] = 0
    found = convolved(place, weight, squares, lambda y: ac.ops.sqrt(y + 1e-12))
    np.testing.assert_allclose(found, np.sqrt(by_torch(weight, squares) + 1e-12), rtol=1e-5)


@pytest.mark.parametrize("side", [3, 7])
def test_a_no_data_mark_reaches_only_the_outputs_that_read_it(place, side):
    x, weight = normal(1, 32, 24, 24), normal(32, 32, side, side) / 100
    is_marked, expected = np.zeros((1, 1, 24, 24)), by_torch(weight, x)
    for (row, column), mark in {(2, 3): np.nan, (9, 17): 1e20, (16, 5): -3.4e38, (21, 20): -9999}.items():
        x[..., row, column], is_marked[..., row, column] = mark, 1
    is_clean = by_torch(np.ones((1, 1, side, side)), is_marked)[0, 0] == 0
    assert_close(convolved(place, weight, x)[..., is_clean], expected[..., is_clean])
