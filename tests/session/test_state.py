import gc
import multiprocessing
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyconv as ac
from torch_oracle import assert_close, normal


def convnet():
    layers = ac.layers
    return ac.Sequential(layers.Conv2d(4, 16, 3), layers.BatchNorm2d(16), layers.ReLU(), layers.Conv2d(16, 2, 3))


X = normal(2, 4, 12, 12)


def fresh_output(model):
    """From a model that no session has seen, so that nothing can be stale."""
    twin = convnet()
    twin.load_state_dict(model.state_dict())
    return ac.Session(twin).run(X)


def test_every_session_sees_training_a_load_and_an_assignment(place):
    model = convnet()
    watchers, trainer = [ac.Session(model), place.session(model)], place.session(model)
    for change in (
        lambda: trainer.train_step(X, normal(2, 2, 8, 8), loss=ac.losses.MSE(), optimizer=ac.optim.SGD(0.5)),
        lambda: model.load_state_dict(convnet().state_dict()),
        lambda: setattr(model[1].running_var, "data", np.full(16, 4)),
    ):
        before = [watcher.run(X) for watcher in watchers]
        change()
        for watcher, old in zip(watchers, before, strict=True):
            assert not np.allclose(watcher.run(X), old)
            assert_close(watcher.run(X), fresh_output(model))


def test_weights_that_were_read_stay_as_they_were_while_training_goes_on():
    model, optimizer = convnet(), ac.optim.SGD(0.1)
    session, seen = ac.Session(model), []
    for _ in range(5):
        session.train_step(X, normal(2, 2, 8, 8), loss=ac.losses.MSE(), optimizer=optimizer)
        seen.append((model[0].weight.data, model[0].weight.data.copy()))
    for kept, copied in seen:
        np.testing.assert_array_equal(kept, copied)


def test_eight_threads_each_get_their_own_result(place):
    session = place.session(convnet())
    inputs = [normal(1 + i % 2, 4, 12, 12, seed=i) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(session.run, inputs * 10))
    for output, x in zip(found, inputs * 10, strict=True):
        np.testing.assert_array_equal(output, session.run(x))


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


def test_memory_levels_off_over_many_sizes():
    session = ac.Session(convnet())

    def held_after(widths):
        for width in widths:
            session.run(np.zeros((1, 4, 5, width), np.float32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(300, 220, -1)), held_after(range(220, 60, -1))
    finally:
        tracemalloc.stop()
    assert late < 1.25 * early


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_session_that_has_run_works_in_a_worker_process(method):
    session = ac.Session(convnet(), backend="avx", threads=2)
    expected = session.run(X)
    with multiprocessing.get_context(method).Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(session.run, (X,)).get(60), expected)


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
