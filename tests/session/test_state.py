import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import anyconv as ac
from torch_oracle import assert_close, normal, twins


def convnet():
    layers = ac.layers
    return ac.Sequential(layers.Conv2d(4, 16, 3), layers.BatchNorm2d(16), layers.ReLU(), layers.Conv2d(16, 2, 3))


X = normal(2, 4, 12, 12)


def test_weights_that_were_read_stay_as_they_were_while_training_goes_on():
    model, optimizer = convnet(), ac.optim.SGD(0.1)
    session, seen = ac.Session(model), []
    for _ in range(5):
        session.train_step(X, normal(2, 2, 8, 8), loss=ac.losses.MSE(), optimizer=optimizer)
        seen.append((model[0].weight.data, model[0].weight.data.copy()))
    for kept, copied in seen:
        np.testing.assert_array_equal(kept, copied)


def test_folded_and_packed_weights_follow_a_change_to_any_one_of_their_sources():
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)))
    session = ac.Session(ours)
    for name, array in ours.state_dict().items():
        session.run(X)
        ours.load_state_dict({name: array * 2}, strict=False)
        theirs.load_state_dict({name: torch.tensor(array * 2)}, strict=False)
        assert_close(session.run(X), theirs.eval()(torch.tensor(X).double()), what=name)


def test_a_run_sees_all_old_or_all_new_weights():
    model, states, expected = convnet(), [], []
    session, done = ac.Session(model), threading.Event()
    for _ in range(2):
        states.append(convnet().state_dict())
        model.load_state_dict(states[-1])
        expected.append(session.run(X))

    def swap():
        while not done.is_set():
            for state in states:
                model.load_state_dict(state)

    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(swap)
        try:
            outputs = [session.run(X) for _ in range(100)]
        finally:
            done.set()
        swapping.result()
    assert all(any(np.array_equal(output, each) for each in expected) for output in outputs)


def test_planning_leaves_the_garbage_collector_as_it_was_even_after_an_error():
    with pytest.raises(ac.ShapeError):
        ac.Session(convnet()).run(X[0])
    assert gc.isenabled()
    gc.disable()
    try:
        ac.Session(convnet()).run(X)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_trained_model_can_be_pickled():
    model = convnet()
    ac.Session(model).train_step(X, normal(2, 2, 8, 8), loss=ac.losses.MSE(), optimizer=ac.optim.Adam())
    np.testing.assert_equal(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict())
