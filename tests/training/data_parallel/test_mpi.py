import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anyconv as ac
from anyconv.backends.cpu.threads import choose_threads
from placements import opencl_device

SCRIPT = Path(__file__).with_name("mpi_cases.py")
CASES = runpy.run_path(str(SCRIPT))


def mpiexec(ranks, *arguments):
    pytest.importorskip("mpi4py", reason="the `mpi` extra is not installed")
    program = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if program is None:
        pytest.skip("there is no mpiexec; PyPI's mpich has one")
    command = [program, "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


class Job:
    def __init__(self, ranks, folder, *cases):
        self.ranks, self.folder, self.done = ranks, folder, mpiexec(ranks, SCRIPT, folder, *cases)
        assert self.done.returncode == 0, self.done.stderr

    def results(self, case):
        return [json.loads((self.folder / f"{case}-{rank}.json").read_text()) for rank in range(self.ranks)]

    def assert_gives(self, case, expected):
        first, *others = self.results(case)
        assert others == [first] * len(others)  # bit for bit
        assert first.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(first[name], values, 0, 1e-6, err_msg=name)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_one_ranks_results_and_an_error_on_one_reaches_all(ranks, tmp_path):
    """One job for all of it, since each start takes seconds."""
    cases = ("cpu", "weighted", "accumulated", "augmented", "stream", "statistics", "mixings", "rerun")
    job = Job(ranks, tmp_path, "failures", *cases, "share")
    for case in cases:
        job.assert_gives(case, CASES[case](None, tmp_path))
    assert job.done.stderr.count("epoch 4/4:   0%") == 1
    assert job.done.stderr.count("Resuming") == 3
    assert job.results("share") == [max(1, choose_threads(None) // ranks)] * ranks

    causes = {
        "label": "got the label 9",
        "callback": "the disk is full",
        "argument": "batch_size",
        "checkpoint": "damaged",
        "length": "number of samples (28 against 27)",
        "folder": "ranks 0 and 1, the training data differs in its inputs",
        "inputs": "the training data differs in its inputs",
        "held out": "the validation data differs in its labels",
        "shards": "a batch of the training data differs in its labels",
        "rate": "SGD(lr=0.25,",
        "validation": "got the label 8",
        "model": "from another model",
    }
    for messages in job.results("failures"):
        assert {name: cause in messages[name] for name, cause in causes.items()} == dict.fromkeys(causes, True)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_one_ranks_results_on_opencl(ranks, tmp_path):
    opencl_device()
    expected = CASES["opencl"](None, tmp_path)
    Job(ranks, tmp_path, "opencl").assert_gives("opencl", expected)


def test_a_job_that_was_killed_resumes_with_another_number_of_ranks(tmp_path):
    assert mpiexec(2, SCRIPT, tmp_path, "killed").returncode != 0
    Job(3, tmp_path, "resumed").assert_gives("resumed", {**CASES["fit"](None), "epochs": [3]})  # the second again


def test_the_command_trains_under_mpiexec_and_reports_once(tmp_path):
    for name in ("red", "blue"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(5):
            Image.new("RGB", (8, 8 + index), name).save(tmp_path / "photos" / name / f"{index}.png")
    start = ac.Sequential(ac.layers.Conv2d(3, 4, 1), ac.layers.Conv2d(4, 2, 1))
    ac.save(start, tmp_path / "start.onnx", input_shapes=[(1, 3, 7, 7)])
    options = ["-o", tmp_path / "out.onnx", "--model", tmp_path / "start.onnx", "--lr", 0.02, "--json"]
    Image.new("RGB", (8, 8)).save(tmp_path / "photos" / "loose.png")
    done = mpiexec(2, "-m", "anyconv", "train", tmp_path / "photos", "--scale", "imagenet", *options)
    assert (done.returncode, done.stderr.count("left out")) == (0, 1), done.stderr
    assert json.loads(done.stdout)["confusion"] == [[1, 0], [0, 1]]
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out.onnx", "out.training.png"]


def test_what_is_no_communicator_is_refused():
    with pytest.raises(ac.ModelError, match="COMM_WORLD"):
        ac.Session(ac.layers.ReLU()).fit([[1.0]], [[1.0]], loss=ac.losses.MSE(), optimizer=ac.optim.SGD(), comm=2)
