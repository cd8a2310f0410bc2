"""`explain` and `profile` on a training step. compiler/test_autotune.py has `tune_kernels`."""

import pickle

import numpy as np
import pytest

import anyconv as ac
from placements import opencl_device
from torch_oracle import normal

X, LABELS, LOSS = normal(4, 2, 6, 6), np.arange(4) % 3, ac.losses.CrossEntropy()


def model():
    nn = ac.layers
    features = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)
    return ac.Sequential(*features, nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))


def test_a_step_has_the_backward_pass_and_the_update_and_a_loss_alone_has_no_update():
    session = ac.Session(model())
    inference, gradients = session.explain(X), session.explain(X, LABELS, loss=LOSS)
    step = session.explain(X, LABELS, loss=LOSS, optimizer=ac.optim.Adam())
    assert [sum(row.op == "conv_weight_grad" for row in rows) for rows in (inference, gradients, step)] == [0, 2, 2]
    assert [any(row.layer == "0.weight" for row in rows) for rows in (gradients, step)] == [False, True]


@pytest.mark.parametrize("optimizer", [None, ac.optim.Adam()])
def test_a_profile_times_the_rows_of_explain(optimizer):
    session, options = ac.Session(model()), {"loss": LOSS, "optimizer": optimizer}
    profile = session.profile(X, LABELS, **options)
    assert [(row.layer, row.op) for row in profile] == [(r.layer, r.op) for r in session.explain(X, LABELS, **options)]
    assert all(row.seconds > 0 and row.flops > 0 for row in profile if row.op == "conv_weight_grad")


@pytest.mark.parametrize(
    ("method", "on"), [("explain", "cpu"), ("profile", "cpu"), ("tune_kernels", "cpu"), ("profile", "opencl")]
)
def test_looking_at_a_step_changes_nothing(method, on, tmp_path, monkeypatch):
    def train(look):
        ac.seed(1)
        net, asked = model(), []
        optimizer = ac.optim.Adam(lambda step: asked.append(step) or 0.1)
        session, losses = ac.Session(net, opencl_device() if on == "opencl" else on), []
        for _ in range(2):
            net.metadata["anyconv_classes"] = "[]"
            before = net.state_dict(), pickle.dumps({**vars(optimizer), "lr": None}), dict(net.metadata)
            look(session, optimizer)
            after = net.state_dict(), pickle.dumps({**vars(optimizer), "lr": None}), dict(net.metadata)
            np.testing.assert_equal(after, before)
            losses.append(session.train_step(X, LABELS, loss=LOSS, optimizer=optimizer))
        assert asked == [0, 1]
        return losses

    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path))
    expected, options = train(lambda *_: None), {"effort": 1, "seconds": 0.05} if method == "tune_kernels" else {}
    found = train(lambda session, each: getattr(session, method)(X, LABELS, loss=LOSS, optimizer=each, **options))
    assert found == pytest.approx(expected, rel=1e-4)  # tuned kernels round differently


@pytest.mark.parametrize("method", ["explain", "profile", "tune_kernels"])
def test_arguments_that_make_no_step_are_refused(method):
    call = getattr(ac.Session(model()), method)
    with pytest.raises(ac.ModelError, match="`optimizer` needs `loss`"):
        call(X, LABELS, optimizer=ac.optim.SGD())
    with pytest.raises(ac.ShapeError, match="x and y, got 3"):
        call(X, X, LABELS, loss=LOSS)
    with pytest.raises(ac.ModelError, match=r"from ac\.optim"):
        call(X, LABELS, loss=LOSS, optimizer="sgd")
