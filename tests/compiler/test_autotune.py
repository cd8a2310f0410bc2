import copy
import functools
import json
import shutil
from dataclasses import replace

import pytest

import anyconv as ac
from anyconv.backends import Implementation, Target
from anyconv.backends.cpu import host_engine
from anyconv.compiler import autotune, tuning_files
from anyconv.ops.primitives import CONV
from placements import opencl_device
from torch_oracle import assert_close, normal

X = normal(1, 16, 20, 20)
PASSES = {"conv", "conv_input_grad", "conv_weight_grad"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def model():
    return ac.Sequential(ac.layers.Conv2d(16, 16, 3, padding=1), ac.layers.ReLU())


def chosen(session):
    return next(f"{row.backend}/{row.algorithm}" for row in session.explain(X) if row.op == "conv")


def test_tuning_stores_a_winner_that_the_session_then_uses(place, cache):
    session = ac.Session(model(), "cpu" if place.backend == "tinycnn" else place.device())
    before = session.run(X)
    session.tune_kernels(X, effort=1)
    (path,) = cache.glob("tuning/*.json")
    assert list(json.loads(path.read_text())["winners"].values()) == [chosen(session)]
    assert_close(session.run(X), before)


def host_like_a_gpu():
    """It keeps its tuning results by precision, as a device with tensor cores does."""

    @functools.cache
    def engine(settings):
        own = copy.copy(host_engine())
        own.identity += f" | {settings.precision}"
        return own

    device = ac.CPUDevice()
    device._target = Target(engine, device._target.backends)
    return device


@pytest.mark.parametrize(
    ("device", "precision", "optimizer"),
    [(host_like_a_gpu, "fp16", ac.optim.Adam()), (ac.CPUDevice, "fp32", None), (opencl_device, "fp32", ac.optim.SGD())],
)
def test_tuning_a_step_decides_its_gradient_convolutions_too(device, precision, optimizer, monkeypatch):
    def with_made_up_time(trial, rival, duration):
        return [], float(rival.name == trial._default.name)

    def convolutions():
        rows = session.explain(X, X, **step)
        return {(row.layer, row.op): (row.backend, row.algorithm) for row in rows if row.op in PASSES}

    session = ac.Session(ac.Sequential(*model(), *model()), device(), precision=precision)
    step = {"loss": ac.losses.MSE(), "optimizer": optimizer}
    before = convolutions()
    monkeypatch.setattr(autotune._Trial, "_measure", with_made_up_time)
    session.tune_kernels(X, X, effort=3, **step)
    after = convolutions()
    assert {op for _, op in after} == PASSES
    assert [key for key in after if after[key] == before[key]] == []


@pytest.mark.filterwarnings("error")
def test_a_step_is_tuned_by_measuring_each_pass(cache):
    session = ac.Session(ac.Sequential(*model(), *model()))
    session.tune_kernels(X, X, effort=1, loss=ac.losses.MSE(), optimizer=ac.optim.Adam())
    (path,) = cache.glob("tuning/*.json")
    ops = {key.split()[0] for key in json.loads(path.read_text())["winners"]}
    assert ops == PASSES


def test_a_tuning_file_works_when_copied_to_another_cache(cache, tmp_path, monkeypatch):
    model().tune_kernel(X, effort=1)
    (path,) = cache.glob("tuning/*.json")
    contents = json.loads(path.read_text())
    (key,) = contents["winners"]
    path.write_text(json.dumps({**contents, "winners": {key: "tinycnn/im2col"}}))
    shutil.copytree(cache, tmp_path / "elsewhere")
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert chosen(ac.Session(model())) == "tinycnn/im2col"


@pytest.mark.parametrize("contents", ["{", "[]", '{"version": 99, "winners": {}}', '{"version": 1, "winners": 3}'])
def test_a_damaged_tuning_file_is_rebuilt(contents):
    path = tuning_files.path_for(host_engine())
    path.parent.mkdir(parents=True)
    path.write_text(contents)
    ac.Session(model()).tune_kernels(X, effort=1)
    assert len(json.loads(path.read_text())["winners"]) == 1


def test_a_resize_is_timed_with_its_own_tables(monkeypatch):
    layer, outputs, measure = ac.layers.Upsample(scale_factor=2), [], autotune._Trial._measure
    monkeypatch.setattr(autotune._Trial, "_measure", lambda *args: outputs.append(measure(*args)) or outputs[-1])
    layer.tune_kernel(X, effort=1)
    (image,), _ = outputs[0]
    assert image.all()
    assert (image == image[:, :, ::2, ::2].repeat(2, 2).repeat(2, 3)).all()


def test_a_spent_budget_tunes_nothing(cache):
    ac.Session(model()).tune_kernels(X, seconds=0)
    assert not cache.exists()


class Faulty(Implementation):
    """Adds two claims that look cheap: one forgets its epilogue, and one cannot be built."""

    backend = ac.BackendType.AVX

    def __init__(self, sound):
        self.sound = sound

    def claims(self, node, surroundings):
        claim = self.sound.claims(node, surroundings)[0]

        def forgetful(builder):
            output = builder.write(claim.epilogue.output)
            source = builder.read(node.inputs[0])
            builder.add(host_engine().copy(source, output), [source], [output])

        def failing(builder):
            raise ac.DeviceError("The build failed.")

        return [replace(claim, algorithm="wrong", emit=forgetful), replace(claim, algorithm="broken", emit=failing)]


def test_a_candidate_that_is_wrong_or_fails_to_build_does_not_win(monkeypatch):
    engine = host_engine()
    sound = next(each for each in engine.implementations[CONV] if each.backend == "avx")
    monkeypatch.setattr(
        engine, "implementations", {**engine.implementations, CONV: [Faulty(sound), *engine.implementations[CONV]]}
    )
    session = ac.Session(model())
    with pytest.warns(UserWarning, match="avx/wrong gives wrong values"):
        session.tune_kernels(X, effort=3)
    assert chosen(session) not in ("avx/wrong", "avx/broken")
