import json
import pickle

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import anyconv as ac
from anyconv._native import enqueue_all
from anyconv.backends.opencl.runtime import overlap, source
from anyconv.backends.opencl.runtime.space import OpenCLSpace
from anyconv.runner import Runner
from anyconv.runtime import Executor
from hardware.rig import LABELS, LOSS, X, losses, model, on_host, python, restarted, with_limits
from torch_oracle import assert_close, normal


def test_a_device_has_the_class_of_its_hardware_and_several_names(device):
    is_gpu = not device.queue.device.type & cl.device_type.CPU
    assert (isinstance(device, ac.GPUDevice), isinstance(device, ac.CPUDevice)) == (is_gpu, not is_gpu)
    assert device == ac.devices()[1] == ac.OpenCLDevice(device.device_type) == pickle.loads(pickle.dumps(device))
    assert ac.Session(model(), ["opencl", "opencl:0"]).devices == (device,)
    assert ac.Session(model(), "auto").devices == (device if is_gpu else ac.CPUDevice(),)


@pytest.mark.parametrize("name", ["gpu:99", "opencl:99"])
def test_an_absent_device_is_an_error_that_lists_the_present_ones(device, name):
    with pytest.raises(ac.DeviceError, match='This machine has "opencl:0"'):
        ac.Session(model(), name)


def test_with_no_driver_the_error_says_what_to_install_and_the_cpu_goes_on():
    printed = python(
        """
import sys, numpy as np, anyconv as ac
assert "pyopencl" not in sys.modules
import pyopencl as cl

def no_driver():
    raise cl.LogicError(cl._cl._ErrorRecord("clGetPlatformIDs", cl.status_code.PLATFORM_NOT_FOUND_KHR, ""))

cl.get_platforms = no_driver
try:
    ac.Session(ac.layers.ReLU(), "gpu")
except ac.DeviceError as error:
    print(error)
print(ac.devices(), ac.Session(ac.layers.ReLU(), "auto").run(np.float32([-1, 2])))
"""
    )
    assert "Install the OpenCL driver" in printed
    assert printed.endswith("[CPUDevice(id=0)] [0. 2.]\n")


@pytest.mark.parametrize("shares_memory", [False, True])
def test_a_training_step_stays_on_the_device_and_matches_the_cpu(device, shares_memory):
    session = ac.Session(model(), with_limits(device, shares_memory=shares_memory))
    assert_close(losses(session), losses(ac.Session(model())))
    rows = session.explain(X, LABELS, loss=LOSS, optimizer=ac.optim.Adam())
    assert {row.device for row in rows} == {"opencl:0"}
    assert [row.op for row in rows].count("download") == 1


def test_an_inverted_residual_block_takes_two_launches_for_its_three_convolutions(device):
    nn, x = ac.layers, normal(1, 4, 6, 6)
    widen = nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU6()
    block = ac.Sequential(*widen, nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 4, 1))
    session = ac.Session(block, device, backend="libdnn")
    assert_close(session.run(x), ac.Session(block).run(x))
    assert [row.op for row in session.explain(x)].count("conv") == 2


def test_one_model_is_split_between_the_cpu_and_the_device(device):
    layers = model()
    device.register_op(layers[3])
    session = ac.Session(layers)
    rows = session.explain(X)
    assert [row.op for row in rows if row.device != "cpu" and row.op != "reduce"] == ["upload", "conv", "download"]
    assert_close(session.run(X), on_host())
    assert_close(losses(pickle.loads(pickle.dumps(session))), losses(ac.Session(model())))


def test_work_that_is_too_large_for_the_device_goes_to_the_cpu_with_a_reason(device):
    small = with_limits(device, largest_block=10000)
    assert "at most 10,000 bytes" in small.check_availability(model()[0], X.shape).reason
    session = ac.Session(model(), small)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert_close(session.run(X), on_host())
    convolution = next(row for row in session.explain(X) if row.op == "conv")
    assert convolution.device == "cpu"
    assert "18,432" in convolution.refused["libdnn"]


def test_exhausted_memory_is_a_device_error_and_the_session_lives_on(device, monkeypatch):
    def exhausted(*arguments):
        raise cl.MemoryError(cl._cl._ErrorRecord("migrate", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, ""))

    session = ac.Session(model(), device)
    with monkeypatch.context() as patch, pytest.raises(ac.DeviceError, match=r"out of memory.*smaller batch"):
        patch.setattr(cl, "enqueue_migrate_mem_objects", exhausted)
        session.run(X)
    assert_close(session.run(X), on_host())
    with pytest.raises(ac.DeviceError, match="bytes in all"):
        ac.Session(model(), with_limits(device, capacity=30000)).run(X)


def test_arrays_stay_on_the_device_between_runs(device, monkeypatch):
    first, second = ac.Session(model()[:3], device), ac.Session(model()[3:], device)
    x = device.to_device(np.concatenate([X, X]))[4:]
    other = pyopencl.array.to_device(device.queue, -X)
    plan, _ = Runner(model()[:3], [device]).plan([x], on_device=True)
    assert {"upload", "download"}.isdisjoint(row.op for row in plan.rows)
    with monkeypatch.context() as patch:
        patch.delattr(pyopencl.array.Array, "get")
        patch.setattr(OpenCLSpace, "download", None)
        result = second.run(first.run(x, on_device=True), on_device=True)
        second.run(first.run(other, on_device=True), on_device=True)
    assert result.queue == device.queue
    assert_close(result.get(), on_host())
    assert_close(losses(ac.Session(model(), device), x), losses(ac.Session(model())))


@pytest.mark.parametrize(
    ("loss", "good", "bad", "complaint"),
    [
        (LOSS, np.array([0, 3, -100, 2]), np.array([0, 4, -100, 2]), "got the label 4, but"),
        (LOSS, LABELS, np.array([0, -1, -100, 2]), "got the label -1, but"),
        (ac.losses.BinaryCrossEntropy(), np.eye(4, dtype="f"), 255 * np.eye(4, dtype="f"), "targets from 0 to 1"),
    ],
)
def test_targets_stay_on_the_device_and_are_checked_there(device, monkeypatch, loss, good, bad, complaint):
    wanted = ac.Session(model()).train_step(X, good, loss=loss, optimizer=ac.optim.SGD(0.1))
    session, task = ac.Session(model(), device), {"loss": loss, "optimizer": ac.optim.SGD(0.1)}
    monkeypatch.delattr(pyopencl.array.Array, "get")
    with pytest.raises(ac.ShapeError, match=complaint):
        session.train_step(X, device.to_device(bad), **task)
    assert_close(session.train_step(X, device.to_device(good), **task), wanted)  # so the bad step changed nothing


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (X.T.astype(float), np.float32),
        (np.uint8([1, 255]), np.float32),
        ([1, 2], np.int64),
        (True, bool),
        (X[:0], np.float32),
        (np.zeros((0, 4)), np.float32),
    ],
)
def test_an_upload_is_a_copy_that_sessions_read_in_place(device, array, dtype):
    uploaded = device.to_device(array)
    assert uploaded.dtype == dtype
    assert device._path().space.holds(uploaded) or not uploaded.size
    np.testing.assert_array_equal(uploaded.get(), array)


def test_an_upload_of_text_is_refused(device):
    with pytest.raises(ac.ShapeError, match="to_device"):
        device.to_device(["a"])


def test_devices_and_layers_may_be_registered_during_a_call(device, monkeypatch):
    layers, run = model(), Executor.run
    session = ac.Session(layers)

    def interrupted(*arguments):
        monkeypatch.undo()
        session.register_device(device)
        device.register_op(layers[3])
        return run(*arguments)

    monkeypatch.setattr(Executor, "run", interrupted)
    for _ in range(2):
        assert_close(session.run(X), on_host())
    assert "opencl:0" in {row.device for row in session.explain(X)}


def test_other_pyopencl_arrays_are_taken_through_the_host(device):
    context = cl.Context([device.queue.device])
    elsewhere = cl.CommandQueue(context)
    unaligned = pyopencl.array.to_device(device.queue, np.append(np.float32(0), X))[1:].reshape(X.shape)
    for x in (
        pyopencl.array.to_device(elsewhere, X),
        pyopencl.array.to_device(device.queue, X.astype(np.float64)),
        pyopencl.array.to_device(device.queue, np.asfortranarray(X)),
        unaligned,
    ):
        assert_close(ac.Session(model(), device).run(x), on_host())
    assert_close(on_host(unaligned), on_host())
    with pytest.raises(ac.ShapeError, match="contiguous"):
        ac.Session(model(), device).run(unaligned[::2])


def test_sub_devices_share_a_context_and_a_model(device):
    hardware = device.queue.device
    if min(hardware.partition_max_sub_devices, hardware.max_compute_units) < 2:
        with pytest.raises(ac.DeviceError, match="sub-devices"):
            device.partition(2)
        return
    left, right = device.partition(2)
    assert left.queue.context == right.queue.context
    assert left.queue.device.max_compute_units == hardware.max_compute_units // 2
    layers = model()
    right.register_op(layers[3])
    session = ac.Session(layers, left)
    assert {row.device for row in session.explain(X)} == {"opencl:0.0", "opencl:0.1"}
    assert_close(session.run(X), on_host())
    with pytest.raises(ac.DeviceError, match="sub-devices, not 1000000000000"):
        device.partition(10**12)


@pytest.mark.faulty_driver
def test_the_tuner_passes_over_a_tile_that_fails_to_build(device, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(source.texts, "libdnn/gemm.cl", "?")
    session = ac.Session(model()[0], restarted(device)[0])
    session.tune_kernels(X, effort=3)
    (file,) = tmp_path.glob("tuning/*.json")
    assert list(json.loads(file.read_text())["winners"].values()) == ["opencl/direct"]
    assert_close(session.run(X), ac.Session(model()[0]).run(X))


def test_arithmetic_on_statistics_and_updates_runs_in_the_launch_that_ends_a_reduction(device):
    session, optimizer = ac.Session(model(), device), ac.optim.SGD(lr=0.1, momentum=0.9)
    rows = session.explain(X, LABELS, loss=LOSS, optimizer=optimizer)
    assert [row.op for row in rows if row.layer in ("1.weight", "1.bias")] == []
    assert [row.algorithm for row in rows if row.layer == "1"].count("elementwise") <= 2  # one in each direction


def test_steps_on_the_side_queue_keep_their_memory_until_they_are_joined(device, monkeypatch):
    """They run as late as they may, by when the main queue has done its worst."""
    waiting, forked = [], []

    def join(side):
        enqueue_all(device.queue.int_ptr, waiting)
        waiting.clear()

    def fork(side, kernels):
        join(side)
        waiting.extend(kernels)
        forked.extend(kernels)

    monkeypatch.setattr(overlap, "_USUAL_STEPS", 2)
    monkeypatch.setattr(overlap, "_LEAST_BYTES", 0)
    overlapping, expected = with_limits(device, overlaps_queues=True), losses(ac.Session(model()))
    assert_close(losses(ac.Session(model(), overlapping)), expected)
    monkeypatch.setattr(overlap.SideQueue, "fork", fork)
    monkeypatch.setattr(overlap.SideQueue, "join", join)
    assert_close(losses(ac.Session(model(), overlapping)), expected)
    assert forked
