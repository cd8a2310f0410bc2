import numpy as np
import pytest

import anyconv as ac
from torch_oracle import check, normal

CHANNELS = [1, 2, 3, 8, 17, 32, 65]


def geometry(seed):
    """Arguments for a convolution, and an input that is large enough for it."""
    random = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(int(value) for value in random.integers(low, high + 1, 2))

    groups = int(random.choice([1, 1, 1, 2, 3]))
    in_channels, out_channels = (groups * int(random.choice(CHANNELS)) for _ in range(2))
    if seed % 5 == 4:  # depthwise, or with a channel multiplier
        groups, out_channels = in_channels, in_channels * int(random.choice([1, 1, 2]))
    kernel, dilation = pair(1, 5), pair(1, 2)
    options = {"stride": pair(1, 3), "padding": pair(0, 3), "dilation": dilation, "groups": groups}
    size = [(taps - 1) * gap + extra for taps, gap, extra in zip(kernel, dilation, pair(1, 12), strict=True)]
    x = normal(int(random.integers(1, 4)), in_channels, *size)
    return (in_channels, out_channels, kernel), {**options, "bias": bool(seed % 2)}, x


def test_any_convolution_and_its_gradients_match_pytorch(place):
    for seed in place.cases(40):
        arguments, options, x = geometry(seed)
        check(lambda nn: nn.Conv2d(*arguments, **options), x, place=place, threads=1 + seed % 3)  # noqa: B023


def test_3x3_convolutions_run_on_the_chosen_backend_and_match_pytorch(place):
    for seed in place.cases(16):
        random = np.random.default_rng(seed)
        channels = [int(count) for count in random.choice(CHANNELS, 2)]
        padding, size = int(random.integers(0, 3)), random.integers(3, 30, 2)
        x = normal(1 + seed % 3, channels[0], *size)
        session = check(lambda nn: nn.Conv2d(*channels, 3, padding=padding), x, place=place)  # noqa: B023
        assert {row.backend for row in session.explain(x) if row.op == "conv"} == {place.backend}


def test_any_transposed_convolution_matches_pytorch(place):
    for seed in place.cases(12):
        arguments, options, x = geometry(seed)
        options["padding"] = tuple(
            min(pad, (taps - 1) // 2) for pad, taps in zip(options["padding"], arguments[2], strict=True)
        )
        options["output_padding"] = tuple(seed % stride for stride in options["stride"])
        check(lambda nn: nn.ConvTranspose2d(*arguments, **options), x, place=place)  # noqa: B023


def test_a_convolution_over_one_axis_matches_pytorch(place):
    check(lambda nn: nn.Sequential(nn.Conv1d(3, 17, 5, stride=2, padding=1), nn.Tanh()), normal(2, 3, 19), place=place)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes_match_pytorch(mode):
    check(lambda nn: nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode=mode), normal(2, 3, 5, 6))


def test_sizes_may_come_as_arrays():
    assert ac.layers.Conv2d(3, 8, np.array([3, 2]), np.array(2)).weight.shape == (8, 3, 3, 2)


def test_initial_weights_are_uniform_within_the_inverse_root_of_the_fan_in():
    layer = ac.layers.Conv2d(32, 200, 3, groups=2)
    bound = 1 / np.sqrt(16 * 9)
    assert 0.99 * bound < np.abs(layer.weight.data).max() <= bound
    assert layer.weight.data.std() == pytest.approx(bound / np.sqrt(3), rel=0.02)
    assert 0.9 * bound < np.abs(layer.bias.data).max() <= bound


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3, 8, 0), {}, "kernel_size"),
        ((3, 8, 3), {"stride": (1, 2, 3)}, "stride"),
        ((3, 8, 3), {"padding": -1}, "padding"),
        ((3, 8, 3), {"groups": 2}, "2 groups"),
        ((3.0, 8, 3), {}, "in_channels"),
        ((3, 8, 3), {"padding": "same", "stride": 2}, "stride 1"),
    ],
)
def test_bad_arguments_are_refused_when_the_layer_is_made(arguments, options, message):
    with pytest.raises(ac.ModelError, match=f"Conv2d.*{message}"):
        ac.layers.Conv2d(*arguments, **options)
