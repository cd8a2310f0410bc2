"""Whole models under precision="bf16" on the CPU, beside float32 and PyTorch's autocast."""

import numpy as np
import pytest
import torch

import anyconv as ac
from anyconv.backends.cpu import instruction_sets
from anyconv.ops.primitives.reduction import MAX
from placements import BF16_SETS, SPLIT_SETS, HostWith
from torch_oracle import normal

nn = ac.layers


@pytest.fixture(params=BF16_SETS)
def device(request):
    return HostWith(request.param)


def error(found, expected):
    return np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)


def blocks(nn, base):
    """A stem, a residual block, an inverted one and a classifier, in anyconv or in PyTorch."""

    def unit(inputs, outputs, side, stride=1, groups=1):
        return [nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]

    class Residual(base):
        def __init__(self, *layers):
            super().__init__()
            self.body = nn.Sequential(*layers)

        def forward(self, x):
            return x + self.body(x)

    stem = [*unit(3, 32, 3), nn.SiLU(), nn.AvgPool2d(2)]
    basic = Residual(*unit(32, 32, 3), nn.SiLU(), *unit(32, 32, 3))
    inverted = Residual(*unit(32, 64, 1), nn.SiLU(), *unit(64, 64, 3, groups=64), nn.SiLU(), *unit(64, 32, 1))
    return nn.Sequential(*stem, basic, inverted, *unit(32, 48, 3, 2), nn.SiLU(), nn.Flatten(), nn.Linear(48 * 36, 40))


def twins():
    torch.manual_seed(0)
    ours, theirs = blocks(nn, ac.Layer), blocks(torch.nn, torch.nn.Module)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs


def test_inference_is_as_close_to_float32_as_autocast_is(device):
    (ours, theirs), x = twins(), normal(2, 3, 24, 24)
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(x)).numpy()
        with torch.autocast("cpu", torch.bfloat16):
            peer = theirs(torch.tensor(x)).float().numpy()
    found = ac.Session(ours, device, precision="bf16").run(x)
    assert found.dtype == np.float32
    assert 1e-4 < error(found, expected) <= error(peer, expected)


def test_gradients_are_as_close_to_float32_as_those_of_autocast(device):
    (ours, theirs), x, labels = twins(), normal(4, 3, 24, 24), np.arange(4)

    def gradients(in_bf16):
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        names, parameters = zip(*theirs.named_parameters(), strict=True)
        return dict(zip(names, (each.numpy() for each in torch.autograd.grad(loss, parameters)), strict=True))

    expected, peer = gradients(False), gradients(True)
    session = ac.Session(ours, device, precision="bf16")
    found = session.gradients(x, labels, loss=ac.losses.CrossEntropy(), training=True)[1]
    for name in (name for name in expected if expected[name].ndim > 1):
        assert 1e-4 < error(found[name], expected[name]) <= 1.25 * error(peer[name], expected[name]), name


@pytest.mark.parametrize("isa", BF16_SETS)
def test_activations_stay_bf16_from_the_first_layer_to_the_last(isa):
    options = {} if isa in SPLIT_SETS else {"backend": "amx"}  # Winograd in float32 can outrun bf16 dot products
    session, x = ac.Session(twins()[0], HostWith(isa), precision="bf16", threads=2, **options), normal(8, 3, 24, 24)
    step = {"loss": ac.losses.CrossEntropy(), "optimizer": ac.optim.SGD(0.1)}
    for rows in session.explain(x), session.explain(x, np.arange(8), **step):
        images = [row for row in rows if row.layer not in ("0", "10", "11")]  # all but the stem and the classifier
        convolutions = [row for row in images if row.op in ("conv", "conv_input_grad", "conv_weight_grad")]
        assert {stage for row in convolutions for stage in row.algorithm.split(" + ")} == {"bf16", "depthwise"}
        assert not [row for row in images if row.op in ("convert", "reorder")]


def test_master_weights_take_updates_that_bf16_would_round_away(device):
    model = nn.Conv2d(32, 32, 3, bias=False)
    model.load_state_dict({"weight": np.ones((32, 32, 3, 3), np.float32)})
    session, x = ac.Session(model, device, precision="bf16"), np.ones((1, 32, 10, 10), np.float32)
    session.train_step(x, x, loss=lambda y, _: y.sum(), optimizer=ac.optim.SGD(2**-26))
    np.testing.assert_array_equal(model.state_dict()["weight"], np.float32(1 - 64 * 2**-26))


class Refiner(ac.Layer):
    """Its first map is its output too, but for a correction that is zero."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        features = self.first(x) + x
        return features + 0 * self.second(features)


def test_a_skip_connection_to_an_output_is_not_rounded(device):
    model, x = Refiner(), normal(1, 32, 12, 12)
    model.first.load_state_dict({name: 0 * value for name, value in model.first.state_dict().items()})
    np.testing.assert_array_equal(ac.Session(model, device, precision="bf16").run(x), x)


class Joining(ac.Layer):
    """Concatenates a feature map with a function of it, for a convolution, and gives out that function too if asked."""

    def __init__(self, function, channels, gives_piece=False):
        super().__init__()
        self.first, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32 + channels, 32, 3)
        self.function, self.gives_piece = function, gives_piece

    def forward(self, x):
        features = self.first(x)
        piece = self.function(features, x)
        y = self.second(ac.ops.cat([features, piece], 1))
        return (y, piece) if self.gives_piece else y


def test_a_sum_may_go_into_a_concatenation(device):
    model, x = Joining(lambda features, _: features.sum(1, keepdim=True), 1), normal(1, 32, 12, 12)
    found = ac.Session(model, device, precision="bf16", backend="amx").run(x)  # or Winograd might win, in float32
    assert 1e-4 < error(found, ac.Session(model, device).run(x)) < 1e-2


def test_an_output_that_goes_into_a_concatenation_is_not_rounded(device):
    model, x = Joining(lambda _, x: 2 * x, 32, gives_piece=True), normal(1, 32, 12, 12)
    np.testing.assert_array_equal(ac.Session(model, device, precision="bf16").run(x)[1], 2 * x)


def test_the_gradient_of_a_maximum_finds_its_winner(device):
    class Peaks(ac.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Conv2d(32, 1, 1)
            self.head.weight.data = np.ones((1, 32, 1, 1), np.float32)

        def forward(self, x):
            return self.head(MAX(self.norm(self.conv(x)), axes=(2, 3)))

    session, x = ac.Session(Peaks(), device, precision="bf16"), normal(4, 8, 9, 9)
    found = session.gradients(x, loss=lambda y, _: y.sum())[1]
    np.testing.assert_allclose(found["norm.bias"], 4, 2e-2)  # 1 from each sample, whichever pixel wins


@pytest.mark.parametrize("threads", [1, 3])
def test_fused_blocks_match_float32(device, threads, monkeypatch):
    monkeypatch.setattr("anyconv.backends.cpu.engine.native.cache_bytes", lambda: 64 << 10)
    monkeypatch.setattr("anyconv.backends.cpu.engine._cached_engine", ac.backends.cpu.engine.HostEngine)
    inverted = nn.Conv2d(32, 64, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 2, 1, groups=64), nn.SiLU(), nn.Conv2d(64, 32, 1)
    model = ac.Sequential(nn.Conv2d(3, 32, 3), nn.MaxPool2d(2), nn.Tanh(), *inverted, nn.Conv2d(32, 20, 3))
    session, x = ac.Session(model, device, precision="bf16", threads=threads), normal(2, 3, 62, 54)
    assert [row.algorithm for row in session.explain(x)][:2] == ["bf16 + pool", "bf16 + depthwise + bf16"]
    assert error(session.run(x), ac.Session(model, backend="avx").run(x)) < 1e-2


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.LSTM(48, 64), lambda: nn.Sequential(nn.Linear(48, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 64))],
)
def test_sequences_match_float32(device, layer):
    model, x = layer(), normal(30, 20, 48)
    found, expected = (ac.Session(model, device, precision=precision).run(x) for precision in ("bf16", "fp32"))
    found, expected = (each[0] if isinstance(each, tuple) else each for each in (found, expected))
    assert 1e-4 < error(found, expected) < 1e-2


@pytest.mark.parametrize("isa", [isa for isa in instruction_sets()[-2:] if isa not in BF16_SETS] or ["generic"])
def test_a_processor_that_gains_nothing_computes_in_float32(isa):
    model, x = twins()[0], normal(2, 3, 24, 24)
    results = (ac.Session(model, HostWith(isa), precision=precision).run(x) for precision in ("bf16", "fp32"))
    np.testing.assert_array_equal(*results)


def test_a_transform_of_coordinates_is_not_rounded(device):
    class Affine(ac.Layer):
        def forward(self, points, matrix):
            return points @ matrix

    points, matrix = 1000 * normal(4000, 3), normal(3, 48)
    assert error(ac.Session(Affine(), device, precision="bf16").run(points, matrix), points @ matrix) < 1e-6


@pytest.mark.filterwarnings("error")
def test_the_autotuner_accepts_the_rounding(device):
    session, x = ac.Session(nn.Conv2d(64, 64, 3), device, precision="bf16"), normal(1, 64, 12, 12)
    session.tune_kernels(x)
    assert "bf16" in [row.algorithm for row in session.explain(x)]
