"""Ties, cancellation, empty batches, and values that are not ordinary numbers."""

import numpy as np
import pytest
import torch

import anyconv as ac
from onnx_oracle import build, node
from torch_oracle import assert_close, normal, twins

MSE = ac.losses.MSE()


def test_the_maximum_of_a_nan_is_nan_and_of_all_minus_infinity_is_minus_infinity(place):
    x = np.array([[[[1, np.nan, -np.inf, -np.inf], [2, 3, -np.inf, -np.inf]]]], np.float32)
    np.testing.assert_array_equal(place.session(ac.layers.MaxPool2d(2)).run(x), [[[[np.nan, -np.inf]]]])


def test_the_first_of_tied_maxima_gets_the_whole_gradient(place):
    session = place.session(ac.layers.MaxPool2d(2))
    _, grads = session.gradients(np.ones((1, 1, 2, 2)), loss=lambda y, _: y.sum(), wrt=["input"])
    np.testing.assert_array_equal(grads["input"][0, 0], [[1, 0], [0, 0]])


@pytest.mark.parametrize("after_a_convolution", [False, True])
def test_the_variance_of_values_near_1000_is_right(place, after_a_convolution):
    """A convolution may gather the statistics while it writes."""
    x, conv, norm = 1000 + 0.1 * normal(16, 4, 32, 32), ac.layers.Conv2d(4, 4, 1), ac.layers.BatchNorm2d(4, momentum=1)
    conv.load_state_dict({"weight": np.eye(4)[..., None, None], "bias": np.zeros(4)})
    model = ac.Sequential(conv, norm) if after_a_convolution else norm
    place.session(model).train_step(x, x, loss=MSE, optimizer=ac.optim.SGD(0))
    np.testing.assert_allclose(norm.running_var.data, x.astype(float).var((0, 2, 3), ddof=1), rtol=0.01)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_fit_normalises_with_the_biased_variance_and_keeps_the_unbiased_one(place, is_loaded):
    """Of 1 and 5 the mean is 3, and the variances are 4 and 8. PyTorch's momentum of 0.25 is 0.75 in a file."""
    x = np.float32([1, 5]).reshape(2, 1, 1, 1)
    model = ac.layers.BatchNorm2d(1, eps=0, momentum=0.25)
    if is_loaded:
        stored = {name: array for name, array in model.state_dict().items() if array.ndim}
        norm = node("BatchNormalization", " ".join(["x", *stored]), epsilon=0.0, momentum=0.75)
        model = ac.load(build([norm], {"x": ("n", 1, 1, 1)}, stored=stored))
    history = place.session(model).fit(x, np.zeros_like(x), loss=MSE, optimizer=ac.optim.SGD(0))
    assert history["loss"] == pytest.approx([1])
    assert model.state_dict()["running_mean"] == pytest.approx([0.25 * 3])
    assert model.state_dict()["running_var"] == pytest.approx([0.75 * 1 + 0.25 * 8])


def test_batch_norm_refuses_to_train_on_one_value_a_channel(place):
    session, x = place.session(ac.Sequential(ac.layers.BatchNorm2d(3))), normal(1, 3, 1, 1)
    with pytest.raises(ac.ShapeError, match=r'BatchNorm2d "0" needs more than one value.*\(1, 3, 1, 1\)'):
        session.train_step(x, x, loss=MSE, optimizer=ac.optim.SGD())


@pytest.mark.parametrize(("side", "steps"), [(1, 2), (2, 3)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_lone_last_sample_joins_another_batch_only_if_batch_norm_needs_that(side, steps, shuffle):
    model, x = ac.layers.BatchNorm2d(3), normal(9, 3, side, side)
    options = {"optimizer": ac.optim.SGD(), "batch_size": 4, "shuffle": shuffle}
    history = ac.Session(model).fit(x, np.arange(9.0), loss=lambda y, target: y.sum() * 0 + target.mean(), **options)
    assert history["loss"] == pytest.approx([4])  # each of 0 to 8, once
    assert model.state_dict()["num_batches_tracked"] == steps


@pytest.mark.parametrize(("side", "steps"), [(1, 2), (2, 3)])
def test_so_does_that_of_a_loader_which_fills_the_same_arrays_again(side, steps):
    model, x, y = ac.layers.BatchNorm2d(3), normal(4, 3, side, side), np.zeros(4)

    class Loader:
        def __len__(self):
            return 3

        def __iter__(self):
            for start in range(0, 9, 4):
                y[:] = range(start, start + 4)
                yield x[: 9 - start], y[: 9 - start]

    options = {"optimizer": ac.optim.SGD(), "epochs": 2}
    history = ac.Session(model).fit(Loader(), loss=lambda y, target: y.sum() * 0 + target.mean(), **options)
    assert history["loss"] == pytest.approx([4, 4])
    assert model.state_dict()["num_batches_tracked"] == 2 * steps


def test_an_empty_batch_gives_an_empty_output_and_training_refuses_it(place):
    layers, x = ac.layers, np.zeros((0, 3, 6, 6))
    session = place.session(ac.Sequential(layers.Conv2d(3, 8, 3), layers.MaxPool2d(2), layers.Flatten()))
    assert session.run(x).shape == (0, 32)
    with pytest.raises(ac.ShapeError, match="empty batch"):
        session.train_step(x, np.zeros((0, 32)), loss=MSE, optimizer=ac.optim.SGD())
    with pytest.raises(ac.ShapeError, match="no samples"):
        session.fit(x, np.zeros((0, 32)), loss=MSE, optimizer=ac.optim.SGD())


def test_an_empty_batch_makes_a_reshape_to_minus_1_ambiguous(place):
    class Flat(ac.Layer):
        def forward(self, x):
            return x.reshape(x.shape[0], -1)

    with pytest.raises(ac.ShapeError, match=r"Flat.*-1"):
        place.session(Flat()).run(np.zeros((0, 3, 2)))


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "options", [{"kernel_size": 3, "padding": 1}, {"kernel_size": 3, "groups": 8}, {"kernel_size": 1}], ids=str
)
def test_what_is_not_finite_stays_so_through_a_fused_relu_and_within_its_sample(place, options, special):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Conv2d(8, 8, **options), nn.ReLU()))
    x = normal(3, 8, 12, 12)
    x[1, 3, 5, 5] = x[1, 2, 0, 0] = x[1, 7, -1, -1] = special
    found, expected = place.session(ours).run(x), theirs(torch.tensor(x).double()).detach().numpy()
    assert not np.isfinite(expected).all()
    assert not np.isfinite(found[~np.isfinite(expected)]).any()
    assert_close(found[::2], expected[::2])


def test_arithmetic_may_treat_denormals_as_zero_while_copies_and_files_keep_them(place, tmp_path):
    """The host's kernels flush them, which is what spares it the slow-down. `benchmarks/overheads.py` times that."""

    class Both(ac.Layer):
        def __init__(self):
            super().__init__()
            self.conv = ac.layers.Conv2d(8, 8, 3, bias=False)

        def forward(self, tiny, usual):
            return self.conv(usual), ac.ops.cat([tiny, ac.ops.pad(tiny, (1, -1))]).permute(0, 2, 3, 1)

    model, tiny = Both(), np.float32(1e-41) * normal(1, 8, 6, 6)
    model.conv.weight.data = weights = np.float32(1e-41) * normal(8, 8, 3, 3)
    product, copy = place.session(model).run(tiny, normal(1, 8, 6, 6))
    assert np.abs(product).max() <= (1e-38 if place.is_opencl else 0)
    shifted = np.pad(tiny[..., :-1], [(0, 0)] * 3 + [(1, 0)])
    assert tiny.any() and copy.tobytes() == np.concatenate([tiny, shifted]).transpose(0, 2, 3, 1).tobytes()

    ac.save(model, tmp_path / "m.onnx", input_shapes=[tiny.shape] * 2)
    ac.save(ac.load(tmp_path / "m.onnx"), tmp_path / "m.safetensors")
    (model := Both()).load_state_dict(tmp_path / "m.safetensors")
    assert model.conv.weight.data.tobytes() == weights.tobytes()
