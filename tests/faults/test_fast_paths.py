"""Shapes that lie just beside a fast path, or at the edge of a vector, a tile or a 32-bit offset."""

import numpy as np
import pytest

import anyconv as ac
from placements import BACKENDS
from torch_oracle import assert_close, check, normal

pytestmark = pytest.mark.usefixtures("quick_tile_builds")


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
