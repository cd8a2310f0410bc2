import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import anyconv as ac

KEY = "anyconv_checkpoint"
X, Y = np.eye(2), np.array([0, 1])
LOSS = ac.losses.CrossEntropy()


def network():
    ac.seed(0)
    return ac.Sequential(ac.layers.Linear(2, 2), ac.layers.Tanh(), ac.layers.Linear(2, 2))


def fit(model, optimizer, path, epochs, **options):
    return ac.Session(model).fit(X, Y, loss=LOSS, optimizer=optimizer, epochs=epochs, checkpoint=path, **options)


def opened(path):
    with safetensors.safe_open(path, "np") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()[KEY], parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("tensors", "facts", "message"),
    [
        ({}, {"version": 2, "layers": 0}, "format version 2, and this anyconv reads up to 1"),
        ({}, {"version": 0}, '"version"'),
        ({}, {"steps": -1}, '"steps"'),
        ({}, {"steps": 0}, '"parameter_steps"'),
        ({}, {"seed": 1.5}, '"seed"'),
        ({}, {"history": {"loss": [1.0], "val_loss": []}}, '"history"'),
        ({}, {"best_epoch": 2}, '"best_epoch"'),
        ({}, {"best_epoch": 1}, 'no tensor "best/0.weight"'),
        ({"model/0.bias": np.zeros(2, np.int32)}, {}, '"model/0.bias" of float32'),
        ({"optimizer/sum/0.bias": np.zeros(2, np.float32)}, {}, 'a use for "optimizer/sum/0.bias"'),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused_by_name(tmp_path, tensors, facts, message):
    path, model = tmp_path / "run", network()
    fit(network(), ac.optim.Adam(), path, 1)
    arrays, stored = opened(path)
    safetensors.numpy.save_file(arrays | tensors, tmp_path / "other", {KEY: json.dumps(stored | facts)})
    with pytest.raises(ac.ModelError, match=f'other": .*{message}'):
        fit(model, ac.optim.Adam(), tmp_path / "other", 2)
    np.testing.assert_equal(model.state_dict(), network().state_dict())


def test_the_metadata_is_standard_json_and_names_no_internal_class(tmp_path):
    class MyAdam(ac.optim.Adam):
        pass

    ac.save(network(), tmp_path / "backbone.onnx", input_shapes=[("batch", 2)])
    model, path = ac.Sequential(ac.load(tmp_path / "backbone.onnx"), ac.layers.ReLU()), tmp_path / "run"
    fit(model, MyAdam(), path, 1, validation=(X, Y))
    fit(model, ac.optim.Adam(), path, 2)
    facts = opened(path)[1]
    assert (facts["optimizer"], facts["layers"]) == ("Adam", {"0": None, "1": "ReLU"})
    assert facts["history"]["val_loss"][1] == "nan"


@pytest.mark.parametrize("make", [ac.optim.Adam, lambda: ac.optim.Adagrad(initial_accumulator_value=0.5)])
def test_an_optimizer_that_has_gone_further_forgets_what_the_checkpoint_does_not_have(tmp_path, make):
    model, used, path = network(), make(), tmp_path / "run"
    model.freeze("0.*")
    fit(model, used, path, 1)
    (tmp_path / "copy").write_bytes(path.read_bytes())
    model.unfreeze()
    fit(model, used, None, 3)
    assert fit(model, used, path, 4) == fit(network(), make(), tmp_path / "copy", 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ac.optim.SGD(0.1, momentum=0.9),
        lambda: ac.optim.AdamW(amsgrad=True),
        lambda: ac.optim.RMSprop(momentum=0.5, centered=True),
        ac.optim.Adamax,
    ],
)
def test_every_slot_of_an_optimizer_is_resumed(tmp_path, make):
    fit(network(), make(), tmp_path / "run", 2, seed=0)
    assert fit(network(), make(), tmp_path / "run", 4) == fit(network(), make(), None, 4, seed=0)
