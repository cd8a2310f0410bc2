"""Gradient accumulation, the moving average, weight decay by glob, and callbacks after each step."""

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import anyconv as ac
from torch_oracle import assert_close, normal

X, Y = normal(22, 4), np.arange(22) % 3
CE = ac.losses.CrossEntropy()


def twins(*, batch_norm=False):
    def network(nn):
        return nn.Sequential(
            nn.Linear(4, 5), nn.BatchNorm1d(5) if batch_norm else nn.Identity(), nn.Tanh(), nn.Linear(5, 3)
        )

    ac.seed(0)
    ours, theirs = network(ac.layers), network(torch.nn)
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    return ours, theirs


def fit(model, **options):
    usual = {"loss": CE, "optimizer": ac.optim.SGD(0.1, momentum=0.9), "batch_size": 4, "shuffle": False, "seed": 0}
    return ac.Session(model).fit(X, Y, **usual | options)


def torch_steps(model, optimizer, size, epochs=1, **options):
    for rows in [slice(start, start + size) for start in range(0, len(X), size)] * epochs:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.tensor(X[rows])), torch.tensor(Y[rows]), **options).backward()
        optimizer.step()
        yield


def assert_same_weights(ours, theirs):
    for name, tensor in theirs.state_dict().items():
        if tensor.is_floating_point():
            assert_close(ours.state_dict()[name], tensor)


@pytest.mark.parametrize("options", [{}, {"weight": [1.0, 0.1, 4.0], "ignore_index": 0}, {"reduction": "sum"}], ids=str)
def test_four_accumulated_batches_are_pytorchs_step_on_their_union(options):
    """The last step has one batch of 4 and one of 2."""
    ours, theirs = twins()
    fit(ours, loss=ac.losses.CrossEntropy(**options), accumulate=4, epochs=2)
    options = {name: torch.tensor(value) if name == "weight" else value for name, value in options.items()}
    list(torch_steps(theirs, torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9), 16, 2, **options))
    assert_same_weights(ours, theirs)


def test_each_accumulated_batch_updates_the_running_statistics():
    ours, theirs = twins(batch_norm=True)
    fit(ours, optimizer=ac.optim.SGD(0), accumulate=4)
    list(torch_steps(theirs, torch.optim.SGD(theirs.parameters(), 0), 4))
    assert_same_weights(ours, theirs)
    assert ours.state_dict()["1.num_batches_tracked"] == 6


def test_the_moving_average_is_pytorchs_and_is_what_is_validated_and_kept():
    ours, theirs = twins(batch_norm=True)
    history = fit(ours, ema=0.8, epochs=2, validation=(X, Y))
    average = AveragedModel(theirs, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    for _ in torch_steps(theirs, torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9), 4, 2):
        average.update_parameters(theirs)
    assert_same_weights(ours, average.module)
    assert history["val_loss"][-1] == pytest.approx(ac.Session(ours).evaluate(X, Y, loss=CE)["loss"])


@pytest.mark.parametrize("patience", [None, 5])
def test_a_run_with_both_resumes_to_the_same_bits(tmp_path, patience):
    options = {"ema": 0.8, "accumulate": 2, "validation": (X, Y), "patience": patience}
    whole, first, resumed, continued, loaded = (twins(batch_norm=True)[0] for _ in range(5))
    fit(whole, epochs=3, **options)
    for model, path, epochs in (
        (first, "a", 2),
        (resumed, "a", 3),
        (loaded, "a", 0),
        (continued, "b", 2),
        (continued, "b", 3),
    ):
        fit(model, epochs=epochs, checkpoint=tmp_path / path, **options)
    for model in (resumed, loaded, continued):
        np.testing.assert_equal(model.state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_weight_decay_by_glob_is_pytorchs_by_group(name):
    ours, theirs = twins()
    fit(ours, optimizer=getattr(ac.optim, name)(0.1, weight_decay={"*.weight": 0.5, "3.*": 0.1}))
    first, last = theirs[0], theirs[3]
    groups = (([first.weight], 0.5), ([first.bias], 0), (last.parameters(), 0.1))
    list(torch_steps(theirs, getattr(torch.optim, name)([{"params": p, "weight_decay": d} for p, d in groups], 0.1), 4))
    assert_same_weights(ours, theirs)
    with pytest.raises(ac.ModelError, match=r'No parameter matches "\*norm\*" of weight_decay'):
        fit(ours, optimizer=ac.optim.SGD(weight_decay={"*norm*": 0}))


def test_a_step_callback_sees_each_step_and_may_stop_the_run():
    seen, model = [], twins()[0]
    first = ac.Session(model).evaluate(X[:16], Y[:16], loss=CE)["loss"]
    callbacks = [seen.append, lambda step: step["step"] == 3]
    history = fit(
        model, optimizer=ac.optim.SGD(lambda step: 0.5**step), epochs=5, accumulate=4, step_callbacks=callbacks
    )
    assert [(step["step"], step["epoch"], step["lr"]) for step in seen] == [(1, 1, 1), (2, 1, 0.5), (3, 2, 0.25)]
    assert seen[0]["loss"] == pytest.approx(first)
    assert history["loss"] == pytest.approx([(16 * first + 6 * seen[1]["loss"]) / 22, seen[2]["loss"]])
