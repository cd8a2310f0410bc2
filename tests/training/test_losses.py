import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anyconv as ac
from torch_oracle import OURS, THEIRS, assert_close, normal, of_function

LOGITS = 3 * normal(6, 5)
LABELS = np.array([0, 4, 2, 2, 1, 3])
WEIGHT = [0.5, 1.0, 2.0, 0.0, 3.0]


def compare(loss, torch_loss, output, target, session=None):
    session = session or ac.Session(ac.layers.Identity())
    value, grads = session.gradients(output, target, loss=loss, wrt=session.input_names)
    tensor = torch.tensor(output, dtype=torch.float64, requires_grad=True)
    expected = torch_loss(tensor, torch.tensor(target.astype(float if target.dtype.kind == "f" else np.int64)))
    expected.backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    assert_close(grads[session.input_names[0]], tensor.grad)


def test_cross_entropy_and_mse_match_pytorch(place):
    session = place.session(ac.layers.Identity())
    compare(ac.losses.CrossEntropy(), F.cross_entropy, LOGITS, LABELS, session)
    compare(ac.losses.CrossEntropy(), F.cross_entropy, 1000 * LOGITS, LABELS, session)
    compare(ac.losses.MSE(), F.mse_loss, LOGITS, normal(6, 5, seed=1), session)


@pytest.mark.parametrize(
    "options",
    [
        {"weight": WEIGHT},
        {"ignore_index": 2},
        {"label_smoothing": 0.2, "weight": WEIGHT, "ignore_index": 4},
        {"reduction": "sum"},
    ],
)
@pytest.mark.parametrize("per_pixel", [False, True])
def test_cross_entropys_options_match_pytorch(options, per_pixel):
    theirs = {**options, "weight": torch.tensor(WEIGHT).double()} if "weight" in options else options
    data = (normal(2, 5, 3, 4), np.arange(24, dtype=np.uint8).reshape(2, 3, 4) % 5) if per_pixel else (LOGITS, LABELS)
    compare(ac.losses.CrossEntropy(**options), torch.nn.CrossEntropyLoss(**theirs), *data)


def test_cross_entropy_takes_probabilities_and_the_default_ignored_label():
    compare(ac.losses.CrossEntropy(), F.cross_entropy, LOGITS, torch.tensor(normal(6, 5, seed=1)).softmax(1).numpy())
    compare(ac.losses.CrossEntropy(), F.cross_entropy, LOGITS, np.where(LABELS == 2, -100, LABELS))


def test_cross_entropy_of_no_labels_sums_to_zero():
    def loss(output, labels):
        return output.sum() + ac.losses.CrossEntropy(reduction="sum")(output[:0], labels)

    value, _ = ac.Session(ac.layers.Identity()).gradients(np.ones((2, 3)), np.zeros(0, int), loss=loss)
    assert value == 6


@pytest.mark.parametrize("weight", [3.0, WEIGHT])
def test_pos_weight_is_pytorchs(weight):
    theirs = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))
    compare(
        ac.losses.BinaryCrossEntropy(pos_weight=weight), theirs, 40 * LOGITS.round(), 1.0 * (normal(6, 5, seed=1) > 0)
    )


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_the_focal_losses_follow_their_paper(gamma):
    def focal(logits, labels):
        cost = F.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-cost).exp()) ** gamma * cost).mean()

    def binary(logits, target):
        cost = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return (torch.where(target > 0, 0.25, 0.75) * (1 - (-cost).exp()) ** gamma * cost).mean()

    compare(ac.losses.Focal(gamma=gamma), focal, LOGITS, LABELS)
    compare(ac.losses.BinaryFocal(gamma=gamma), binary, LOGITS, np.eye(5)[LABELS])
    session, certain = ac.Session(ac.layers.Identity()), 200 * np.eye(5)[LABELS] - 100
    for loss, target in ((ac.losses.Focal, LABELS), (ac.losses.BinaryFocal, np.eye(5)[LABELS])):
        assert np.isfinite(
            *session.gradients(certain, target, loss=loss(gamma=gamma), wrt=session.input_names)[1].values()
        ).all()


def test_dice_and_the_binary_losses_take_masks_with_ignored_pixels():
    labels = np.arange(24).reshape(2, 3, 4) % 3

    def dice(predicted, true, counts=1, axes=(2, 3)):
        return 1 - (2 * (predicted * true * counts).sum(axes) + 1) / (((predicted + true) * counts).sum(axes) + 1)

    def one_hot(labels):
        return F.one_hot(labels.clip(0), 3).permute(0, 3, 1, 2)

    logits, masked = normal(2, 3, 3, 4), np.where(labels == 2, -100, labels)
    compare(
        ac.losses.Dice(smooth=1), lambda y, t: dice(y.softmax(1), one_hot(t), t[:, None] >= 0).mean(), logits, masked
    )
    pooled = ac.losses.Dice(smooth=1, batch=True, include_background=False)
    compare(pooled, lambda y, t: dice(y.softmax(1), one_hot(t), axes=(0, 2, 3))[1:].mean(), logits, labels)
    compare(ac.losses.Dice(smooth=1), lambda y, t: dice(y.sigmoid(), t).mean(), logits, 1.0 * (logits[::-1] > 0))
    single = logits[:, :1]
    compare(
        ac.losses.Dice(smooth=1), lambda y, t: dice(y.sigmoid(), t[:, None], t[:, None] >= 0).mean(), single, masked
    )
    bce = F.binary_cross_entropy_with_logits
    compare(ac.losses.BinaryCrossEntropy(), lambda y, t: bce(y[:, 0][t >= 0], t[t >= 0].double()), single, masked)


def test_huber_and_the_insensitive_l1_match_pytorch():
    target = normal(6, 5, seed=1)
    compare(ac.losses.Huber(delta=2), torch.nn.HuberLoss(delta=2), LOGITS, target)
    compare(ac.losses.EpsilonInsensitiveL1(epsilon=2), lambda y, t: ((y - t).abs() - 2).relu().mean(), LOGITS, target)


def test_l1_and_binary_cross_entropy_match_pytorch():
    logits = np.array([[-200, -2, 0, 3, 200]], np.float32)
    compare(ac.losses.L1(), F.l1_loss, logits, normal(1, 5))
    compare(ac.losses.BinaryCrossEntropy(), F.binary_cross_entropy_with_logits, logits, np.array([[1, 0, 1, 0.3, 0]]))
    confident = ac.Session(ac.layers.Identity()).evaluate([[20.0]], [[1]], loss=ac.losses.BinaryCrossEntropy())
    assert confident["loss"] == pytest.approx(np.exp(-20), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "output", "target", "message"),
    [
        (ac.losses.MSE(), normal(4, 1), normal(4), r"MSE.*\(4, 1\) and \(4,\)"),
        (ac.losses.CrossEntropy(), LOGITS, LABELS - 3, "label -3"),
        (ac.losses.CrossEntropy(), LOGITS, LABELS + 1, "label 5"),
        (lambda y, t: ac.losses.CrossEntropy()(y, t[:, 0]), LOGITS, LABELS[:, None] + 1, "label 5"),
        (ac.losses.CrossEntropy(), LOGITS, LABELS * 1.0, r"integer labels of shape \(6,\)"),
        (ac.losses.CrossEntropy(), LOGITS, None, "one target, got none"),
        (ac.losses.MSE(reduction="none"), LOGITS, LOGITS, "one element"),
        (ac.losses.MSE(), LOGITS[:0], LOGITS[:0], "empty batch"),
    ],
)
def test_bad_targets_are_named(loss, output, target, message):
    with pytest.raises(ac.ShapeError, match=message):
        ac.Session(ac.layers.Identity()).gradients(output, target, loss=loss)


def through(function):
    return ac.Session(of_function(function)(OURS))


IMAGES, PIXEL_LABELS = 30 * normal(2, 5, 3, 4), np.arange(96).reshape(2, 6, 8) % 5


def test_cross_entropy_takes_the_logits_from_before_a_softmax(place):
    compare(ac.losses.CrossEntropy(), F.cross_entropy, 100 * LOGITS, LABELS, place.session(ac.layers.Softmax(1)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_softmax_is_found_behind_a_transpose_and_an_upsampling(mode):
    def enlarged(F, x):
        return F.interpolate(x, scale_factor=2, mode=mode)

    session = through(lambda F, x: enlarged(F, F.softmax(x.permute(0, 2, 3, 1), 3).permute(0, 3, 1, 2)))
    compare(ac.losses.CrossEntropy(), lambda y, t: F.cross_entropy(enlarged(F, y), t), IMAGES, PIXEL_LABELS, session)


def test_binary_cross_entropy_takes_the_logits_from_before_sigmoids():
    session = through(lambda F, x: F.cat([F.sigmoid(x[:, :2]), F.sigmoid(x[:, 2:])], 1).flatten(1))
    targets = (normal(2, 60) > 0) * 1.0

    def expected(y, t):
        return F.binary_cross_entropy_with_logits(y.flatten(1), t)

    compare(ac.losses.BinaryCrossEntropy(), expected, IMAGES, targets, session)


def test_ctc_takes_a_softmax_for_its_logarithm_and_refuses_logits():
    scores, labels = normal(6, 2, 5), np.array([[1, 2], [3, 4]])

    def expected(y, t):
        return F.ctc_loss(y.log_softmax(2), t, (6, 6), (2, 2))

    compare(ac.losses.CTC(), expected, scores, labels, ac.Session(ac.layers.Softmax(2)))
    with pytest.raises(ac.ShapeError, match=r"gets logits\. Pass them through log_softmax"):
        ac.Session(ac.layers.Linear(5, 5)).gradients(scores, labels, loss=ac.losses.CTC())


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.softmax(x, 0),
        lambda F, x: F.hardsigmoid(x),
        lambda F, x: F.dropout(F.sigmoid(x)),
        lambda F, x: (F.tanh(x) + 1) / 2,
        lambda F, x: F.exp(F.log_softmax(x, 1)),
        lambda F, x: F.clamp(F.sigmoid(x), 1e-6, 1 - 1e-6),
        lambda F, x: (F.softmax(x, 1) + F.softmax(2 * x, 1)) / 2,
        lambda F, x: 1 / (1 + F.exp(-x)),
        lambda F, x: (powers := F.exp(x)) / powers.sum(1, keepdim=True),
    ],
)
@pytest.mark.parametrize("loss", [ac.losses.CrossEntropy(), ac.losses.BinaryCrossEntropy()])
def test_probabilities_that_cannot_be_followed_back_are_an_error(function, loss):
    with pytest.raises(ac.ShapeError, match="takes logits, but gets probabilities"):
        through(function).gradients(LOGITS, np.eye(5)[LABELS], loss=loss)


@pytest.mark.parametrize(
    "function", [lambda F, x: F.log(F.softmax(x, 1)), lambda F, x: 10 * F.sigmoid(x) - 5, lambda F, x: F.silu(x)]
)
def test_logits_that_are_made_from_probabilities_stay_as_they_are(function):
    def expected(y, t):
        return F.cross_entropy(function(THEIRS.F, y), t)

    compare(ac.losses.CrossEntropy(), expected, LOGITS, LABELS, through(function))


@pytest.mark.parametrize(
    "loss",
    [
        ac.losses.BinaryCrossEntropy(),
        ac.losses.CrossEntropy(),
        lambda y, t: ac.losses.BinaryCrossEntropy()(y, t / 2),
        lambda y, t: ac.losses.BinaryCrossEntropy(reduction="none")(y, t).mean(),
    ],
)
def test_a_mask_of_0_and_255_is_an_error(loss, place):
    with pytest.raises(ac.ShapeError, match=r"needs targets from 0 to 1.*Divide a mask"):
        place.session(ac.layers.Identity()).gradients(LOGITS, 255.0 * np.eye(5)[LABELS], loss=loss, wrt=["input"])


def test_targets_that_are_masked_out_may_be_anything():
    def masked(terms):
        return lambda y, t: (terms(y, t, reduction="none") * (t < 255)).sum()

    ours = masked(lambda y, t, **options: ac.losses.BinaryCrossEntropy(**options)(y, t))
    compare(ours, masked(F.binary_cross_entropy_with_logits), LOGITS[:1, :3], np.array([[0.0, 1, 255]]))


@pytest.mark.parametrize("factors", [(1, 2), (np.ones(5), np.full(5, 2))])
@pytest.mark.parametrize(("base", "expected"), [(ac.losses.MSE, [1, 4]), (ac.losses.Huber, [0.5, 1.5])])
def test_losses_that_differ_in_the_attributes_of_a_subclass_share_no_plan(factors, base, expected):
    class Scaled(base):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def __call__(self, output, target):
            return super().__call__(output * self.factor, target)

    session, ones = ac.Session(ac.layers.Identity()), np.ones((1, 5))
    assert [session.evaluate(ones, 0 * ones, loss=Scaled(factor))["loss"] for factor in factors] == expected


def test_assigning_an_attribute_of_a_loss_that_is_a_layer_takes_effect():
    class Scaled(ac.Layer):
        def forward(self, output, target):
            return output.sum() * self.factor

    session, loss = ac.Session(ac.layers.Identity()), Scaled()
    for loss.factor in (1, 2):
        assert session.gradients(np.ones(3), loss=loss)[0] == 3 * loss.factor


def test_accuracy_passes_over_the_labels_that_a_wrapped_loss_ignores():
    inner = ac.losses.CrossEntropy(ignore_index=255)
    session = ac.Session(ac.layers.Identity())
    found = session.evaluate(np.eye(3), np.array([0, 255, 1]), loss=lambda output, target: 2 * inner(output, target))
    assert (found["accuracy"], found["confusion"].sum()) == (0.5, 2)
