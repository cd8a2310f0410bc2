import hashlib
import json
import re
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import anyconv as ac
from anyconv.training.checkpoints import checkpoint
from anyconv.training.early_stopping import EarlyStopping
from anyconv.training.progress import Progress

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


def write(path, arrays, facts):
    """With the checksum as the manual defines it."""
    text, names = json.dumps(facts), sorted(arrays)
    listed = json.dumps([text, [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]])
    checksum = hashlib.sha256(listed.encode() + b"".join(arrays[name].tobytes() for name in names)).hexdigest()
    safetensors.numpy.save_file(arrays, path, {KEY: text, "anyconv_checksum": checksum})


@pytest.mark.parametrize(
    ("tensors", "facts", "message"),
    [
        ({}, {"version": 3, "layers": 0}, "format version 3, and this anyconv reads up to 2"),
        ({}, {"version": 0}, '"version"'),
        ({}, {"steps": -1}, '"steps"'),
        ({}, {"steps": 0}, '"parameter_steps"'),
        ({}, {"seed": 1.5}, '"seed"'),
        ({}, {"history": {"loss": [1.0], "val_loss": []}}, '"history"'),
        ({}, {"stages": [{"epochs": 1}]}, '"stages"'),
        ({}, {"best_epoch": 2}, '"best_epoch"'),
        ({}, {"best_epoch": 1}, 'no tensor "best/0.bias"'),
        ({"model/0.bias": np.zeros(2, np.int32)}, {}, '"model/0.bias" of float32'),
        ({"optimizer/sum/0.bias": np.zeros(2, np.float32)}, {}, 'Adam has no use for "sum"'),
        ({"optimizer/exp_avg/9.bias": np.zeros(2, np.float32)}, {}, 'a use for "optimizer/exp_avg/9.bias"'),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused_by_name(tmp_path, tensors, facts, message):
    path, model = tmp_path / "run", network()
    fit(network(), ac.optim.Adam(), path, 1)
    arrays, stored = opened(path)
    write(tmp_path / "other", arrays | tensors, stored | facts)
    with pytest.raises(ac.ModelError, match=f'other": .*{message}'):
        fit(model, ac.optim.Adam(), tmp_path / "other", 2)
    np.testing.assert_equal(model.state_dict(), network().state_dict())


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file[:-16] + bytes(16),
        lambda file: file.replace(b'seed\\": 5', b'seed\\": 6'),
        lambda file: file.replace(b'version\\": 2', b'version\\": 1'),
        lambda file: file.replace(b"anyconv_checksum", b"anyconv_checksun"),
        lambda file: re.sub(rb"(?<=exp_avg/)[02](?=.bias)", lambda name: b"%d" % (2 - int(name[0])), file),
    ],
    ids=["values", "metadata", "version", "no checksum", "swapped names"],
)
def test_the_checksum_covers_the_values_their_names_and_the_metadata(tmp_path, damage):
    fit(network(), ac.optim.Adam(), path := tmp_path / "run", 1, seed=5)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ac.ModelError, match="its checksum is wrong"):
        fit(network(), ac.optim.Adam(), path, 2)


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
    fit(model, used, path, 3)
    path.write_bytes((tmp_path / "copy").read_bytes())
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


def test_saving_resuming_and_the_best_weights_take_no_more_memory_than_they_must(place, tmp_path):
    def wide():
        return ac.Sequential(*(ac.layers.Linear(256, 256, bias=False) for _ in range(8)))

    def peak(function, *arguments):
        """In units of the weights' size."""
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        function(*arguments)
        return (tracemalloc.get_traced_memory()[1] - before) / (8 * 256 * 256 * 4)

    def step():
        session.train_step(x, x, loss=loss, optimizer=optimizer)

    def resume(model):
        stored = checkpoint.load(tmp_path / "run", model)
        stored.restore(stored.weights, {}, ac.optim.Adam())

    model, optimizer, loss, x = wide(), ac.optim.Adam(), ac.losses.MSE(), np.ones((1, 256), np.float32)
    session, stopping, progress = place.session(model), EarlyStopping(1, "loss", "min"), Progress(0)
    tracemalloc.start()
    try:
        step()
        for most in (1.1, 0.2):  # the second best weights take the place of the first
            step()
            progress.add_epoch({"loss": most})
            assert peak(stopping.note, progress, model) < most
        assert max(peak(step) for _ in range(3)) < 0.5  # they keep no block of the steps
        assert peak(checkpoint.save, tmp_path / "run", model, optimizer, progress) < 0.4
        assert peak(resume, wide()) < 4.1  # the file has the weights, the best ones and Adam's two moments
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("weights", [None, "../other", 1])
def test_a_finished_stage_must_name_its_weights_by_a_checksum(tmp_path, weights):
    for epochs in (1, 2):
        fit(network(), ac.optim.Adam(), path := tmp_path / "run", epochs)
    arrays, facts = opened(path)
    facts["stages"][0]["weights"] = weights
    write(path, arrays, facts)
    with pytest.raises(ac.ModelError, match='"stages"'):
        fit(network(), ac.optim.Adam(), path, 1)


def test_a_frozen_tensor_is_not_stored_again_with_the_best_weights(tmp_path):
    (model := network()).freeze("0.*")
    fit(model, ac.optim.SGD(0.1), tmp_path / "run", 2, patience=1, validation=(X, 1 - Y))
    names = {name for name in opened(tmp_path / "run")[0] if name.endswith("weight")}
    assert names == {"model/0.weight", "model/2.weight", "best/2.weight"}
