"""Drivers that miscompile a kernel, crash in it, or cannot build or launch it. A corrupted source stands for each."""

import os
import subprocess
import sys

import numpy as np
import pytest

import anyconv as ac
from anyconv._native import DriverError
from anyconv.backends.opencl.engine import OpenCLEngine
from anyconv.backends.opencl.libdnn import gemm
from anyconv.backends.opencl.libdnn.tiles import WarpgroupTile, tiles_for
from anyconv.backends.opencl.ops import expression
from anyconv.backends.opencl.runtime import known_answer, segment, source, verifier
from anyconv.compiler import tuning_files
from anyconv.graph import call
from anyconv.hardware import discovery, opencl_engines
from backends.opencl.rig import real_or_emulated_tensor_cores
from hardware.rig import restarted
from torch_oracle import assert_close, normal

pytestmark = [pytest.mark.faulty_driver, pytest.mark.usefixtures("quick_builds")]

nn = ac.layers
X = normal(2, 8, 12, 12)
GEOMETRY = "kernel 3x3 stride 1x1 dilation 1x1 pads 1x1 1x1 groups 1"
WRONG = "gives wrong values in a known-answer test"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def spoiling_stores(condition="1"):
    """Code that doubles what one work-item of each group stores."""
    return f"""
#if {condition}
#undef STORE
#define STORE(type, at, value) JOIN(store_, VECTOR_OF(type))(at, (value) * (get_local_id(0) == 3 ? 2.0f : 1.0f))
#endif
"""


@pytest.fixture
def corrupt(monkeypatch):
    def corrupt(file, prefix="", old="", new=""):
        text = source._read(file)
        assert old in text
        monkeypatch.setitem(source.texts, file, prefix + text.replace(old, new))

    return corrupt


@pytest.fixture
def no_children(device, monkeypatch):
    """Mocks do not reach the child in which an unproven driver is tested."""
    monkeypatch.setattr(verifier, "_STABLE_PLATFORMS", (device.queue.device.platform.name,))


@pytest.fixture
def tested(no_children, monkeypatch):
    """The known-answer tests that have run in this process."""
    tests, passes = [], known_answer._passes
    monkeypatch.setattr(known_answer, "_passes", lambda engine, test: tests.append(test) or passes(engine, test))
    return tests


def convolution():
    ac.seed(1)
    return nn.Conv2d(8, 16, 3, padding=1)


def steps(device, layer, x=X, op="conv", **options):
    """The rows of one operation, in a new process, once the result has been compared with the CPU's."""
    session = ac.Session(layer, restarted(device)[0], **options)
    assert_close(session.run(x), ac.Session(layer).run(x), 1e-4)
    return [row for row in session.explain(x) if row.op == op]


@pytest.mark.parametrize(
    ("file", "build", "x", "op"),
    [
        ("libdnn/gemm.cl", convolution, X, "conv"),
        ("libdnn/gemm.cl", lambda: nn.Linear(256, 128), normal(512, 256), "matmul"),
        ("libdnn/depthwise.cl", lambda: nn.Conv2d(8, 8, 3, groups=8), X, "conv"),
        ("opencl/max_pool.cl", lambda: nn.MaxPool2d(2), X, "max_pool"),
    ],
    ids=["convolution", "matmul", "depthwise", "pooling"],
)
def test_a_miscompiled_kernel_gives_way_to_the_plain_one(device, corrupt, file, build, x, op):
    corrupt(file, spoiling_stores("defined(FILTER) || defined(TILE_ROWS)"))
    (row,) = steps(device, build(), x, op, backend="libdnn")
    assert row.backend == "opencl"
    assert f"{file} {WRONG}" in row.refused["libdnn"]


@pytest.mark.parametrize(
    ("file", "addition"), [("winograd.cl", "sum += "), ("winograd_outputs.cl", "sums[i] += ")], ids=["fast", "direct"]
)
def test_a_miscompiled_winograd_gives_way_to_the_gemm(device, corrupt, tested, file, addition):
    corrupt(f"libdnn/{file}", old=addition, new=f"{addition}2 * ")
    x = np.broadcast_to(np.float32(0), (64, 128, 28, 28))
    (row,) = (row for row in ac.Session(nn.Conv2d(128, 128, 3), restarted(device)[0]).explain(x) if row.op == "conv")
    assert row.algorithm.startswith("gemm")
    assert WRONG in row.refused["libdnn/winograd"]
    assert max(array.size for test in tested for _, array in test.inputs) <= 128 * 128 * 9


def test_a_miscompiled_fused_kernel_gives_way_to_its_parts(device, corrupt):
    corrupt("libdnn/pointwise_depthwise.cl", spoiling_stores())
    block = ac.Sequential(nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16))
    first, second = steps(device, block, normal(1, 4, 6, 6), backend="libdnn")
    assert (first.backend, second.algorithm.split()[0]) == ("libdnn", "depthwise")
    assert WRONG in first.refused["libdnn/gemm + depthwise"]


@pytest.mark.parametrize(("old", "new"), [("", ""), ("lane = 1; lane < lanes", "lane = 2; lane < lanes")])
def test_a_miscompiled_gate_gives_way_to_its_parts(device, corrupt, old, new):
    corrupt("libdnn/squeeze_excite.cl", old=old, new=new)
    gate = ac.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 3, 1), nn.SiLU(), nn.Conv2d(3, 8, 1), nn.Sigmoid())
    session = ac.Session(gate, restarted(device, gpu=True)[0])
    assert_close(session.run(X), ac.Session(gate).run(X), 1e-5)
    assert any(row.algorithm == "squeeze-and-excite" for row in session.explain(X)) == (old == new)


def test_a_fault_under_one_define_spares_the_other_programs(device, corrupt):
    corrupt("libdnn/gemm.cl", spoiling_stores("VECTOR == 1"))
    layers = ac.Sequential(convolution(), nn.Conv2d(16, 7, 3))
    assert [row.backend for row in steps(device, layers, backend="libdnn")] == ["libdnn", "opencl"]


def test_a_fault_that_only_a_larger_job_would_meet_is_found_on_a_small_one(device, corrupt):
    """For the verdict holds at all sizes."""
    corrupt("libdnn/tile.cl", old="row_tile * TILE_ROWS", new="0")
    (row,) = steps(device, nn.Conv2d(8, 8, 1), normal(2, 8, 2, 2), backend="libdnn")
    assert row.backend == "opencl"


def test_a_large_job_is_tested_on_a_miniature(device, tested):
    rows = ac.Session(convolution(), restarted(device)[0], backend="libdnn").explain(
        np.broadcast_to(X[:1, :, :1, :1], (8, 8, 400, 400))
    )
    assert "libdnn" in [row.backend for row in rows]
    assert max(array.size for test in tested for _, array in (*test.inputs, *test.expected)) < 20_000


def test_a_fault_in_the_depth_is_found_on_a_miniature_volume(device, corrupt, tested):
    corrupt("libdnn/im2col.cl", old="has_plane(p.window.input, at.z)", new="(at.z == 0)")
    session = ac.Session(nn.Conv3d(8, 16, 3, padding=1), restarted(device)[0], backend="libdnn")
    (row,) = (row for row in session.explain(np.broadcast_to(np.float32(0), (2, 8, 64, 64, 64))) if row.op == "conv")
    assert WRONG in row.refused["libdnn"]
    assert max(array.size for test in tested for _, array in (*test.inputs, *test.expected)) < 50_000


class Rounded(ac.Layer):
    def __init__(self):
        self.conv = convolution()

    def forward(self, x):
        return call("Round", self.conv(x) * 64)


@pytest.mark.parametrize(("code", "backend"), [("rint({} * 1.00005f)", "libdnn"), ("floor({})", "opencl")])
def test_an_epilogue_may_round_a_near_tie_either_way(device, monkeypatch, code, backend):
    monkeypatch.setitem(expression._OPERATIONS, "round", code)
    session = ac.Session(Rounded(), restarted(device)[0], backend="libdnn")
    assert [row.backend for row in session.explain(X) if row.op == "conv"] == [backend]


def test_a_sound_kernel_passes_where_padding_makes_one_row_into_several(device):
    layer, x = nn.Conv2d(8, 8, (3, 1), padding=(2, 0)), X[:, :, :1, :2]
    assert steps(device, layer, x, backend="libdnn")[0].backend == "libdnn"


def test_miscompiled_gradients_give_way_in_training(device, corrupt):
    corrupt("libdnn/gemm.cl", spoiling_stores())
    layer, options = convolution(), {"loss": lambda y, _: (y * y).sum(), "wrt": ["weight", "input"]}
    found = ac.Session(layer, restarted(device)[0], backend="libdnn").gradients(X, **options)[1]
    for name, expected in ac.Session(layer).gradients(X, **options)[1].items():
        assert_close(found[name], expected, 1e-4)


def test_a_miscompiled_tensor_core_kernel_is_found_in_its_own_precision(device, corrupt, monkeypatch):
    corrupt("libdnn/gemm.cl", spoiling_stores("MMA_K == 16"))
    cores = real_or_emulated_tensor_cores(device._path(), monkeypatch)
    lowered, layer, x = restarted(device, tensor_cores=cores)[0], nn.Conv2d(8, 8, 1), X[:1]
    session = ac.Session(layer, lowered, backend="libdnn", precision="fp16")
    assert_close(session.run(x), ac.Session(layer).run(x))
    assert any(WRONG in row.refused.get("libdnn", "") for row in session.explain(x))


def test_wgmma_that_does_not_build_gives_way_to_mma_sync(device, corrupt, monkeypatch):
    cores = real_or_emulated_tensor_cores(device._path(), monkeypatch)
    if not any(core.is_warpgroup for core in cores):
        pytest.skip("this GPU has tensor cores, but no wgmma")
    corrupt("libdnn/wgmma.cl", "#error no such target\n")
    monkeypatch.setattr(WarpgroupTile, "seconds", lambda *problem: 0.0)
    monkeypatch.setattr(gemm, "candidates", gemm.candidates.__wrapped__)  # which remembers no estimate
    lowered, layer, x = restarted(device, tensor_cores=cores)[0], nn.Conv2d(8, 8, 1), X[:1]
    session = ac.Session(layer, lowered, backend="libdnn", precision="fp16")
    assert_close(session.run(x), ac.Session(layer).run(x), 2e-3)
    (row,) = (row for row in session.explain(x) if row.op == "conv")
    assert row.algorithm.endswith("fp16")
    assert "cannot be built" in row.refused["libdnn/gemm fp16 wgmma"]


def test_a_miscompiled_matmul_on_bf16_gives_way(device, corrupt):
    corrupt("libdnn/register_fetch.cl", "#define load_bfloat4(at) load_bfloat4(at).xxzw\n")
    layer, x = nn.Linear(256, 128), normal(512, 256)
    session = ac.Session(layer, restarted(device, tensor_cores=())[0], precision="bf16")
    assert_close(session.run(x), ac.Session(layer).run(x))
    assert any(WRONG in row.refused.get("libdnn", "") for row in session.explain(x))


def test_element_wise_work_that_is_wrong_only_on_bf16_is_an_error(device, corrupt):
    corrupt("opencl/map.cl", "#define load_bfloat4(at) load_bfloat4(at).yxzw\n")
    with pytest.raises(ac.DeviceError, match=f"map.cl {WRONG}"):
        ac.Session(nn.ReLU(), restarted(device)[0], precision="bf16").run(X)


@pytest.mark.parametrize(
    ("precision", "old", "new"),
    [
        ("fp32", "", ""),
        ("fp32", "get_group_id(0) - scalars.first_group", "0"),
        ("fp32", "loop < LOOPS; ++loop) sum", "loop < 2; ++loop) sum"),
        ("bf16", "typedef struct {", "#define store_bfloat(at, value) store_bfloat(at, -value)\ntypedef struct {"),
    ],
    ids=["sound", "later work-groups", "strides", "16-bit copies"],
)
def test_a_miscompiled_fused_optimizer_gives_way_to_a_launch_for_each_update(device, corrupt, precision, old, new):
    corrupt("opencl/map_batch.cl", old=old, new=new)
    layers, task = (nn.PReLU(8), nn.PReLU(8)), {"loss": ac.losses.MSE(), "optimizer": ac.optim.SGD(lr=1)}
    sessions = ac.Session(layers[0], restarted(device)[0], precision=precision), ac.Session(layers[1])
    assert any("tensors" in row.algorithm for row in sessions[0].explain(X, X, **task)) == (not old)
    for session, optimizer in zip(sessions, (task["optimizer"], ac.optim.SGD(lr=1)), strict=True):
        session.train_step(X, X, loss=task["loss"], optimizer=optimizer)
    assert_close(*(layer.state_dict()["weight"] for layer in layers), 1e-4)


def test_a_tiled_kernel_that_does_not_build_gives_way(device, corrupt):
    corrupt("libdnn/gemm.cl", "#error no such luck\n")
    for layer, x, op in (convolution(), X, "conv"), (nn.Linear(256, 128), normal(512, 256), "matmul"):
        (row,) = steps(device, layer, x, op, backend="libdnn")
        assert row.backend == "opencl"
        assert "gemm.cl cannot be built or launched" in row.refused["libdnn"]


def test_a_tiled_kernel_that_passed_before_and_is_now_allowed_too_few_work_items_gives_way(device, monkeypatch):
    assert steps(device, convolution(), backend="libdnn")[0].backend == "libdnn"
    monkeypatch.setattr(OpenCLEngine, "_group_limit", lambda self, kernel: 2)
    assert "only 2 work-items" in steps(device, convolution(), backend="libdnn")[0].refused["libdnn"]


def test_a_tiled_kernel_that_does_not_launch_gives_way(device, no_children, monkeypatch):
    enqueue = segment.enqueue_all

    def refusing(queue, kernels):
        if any(kernel in tiled for kernel in kernels):
            raise DriverError("clEnqueueNDRangeKernel", -5)
        enqueue(queue, kernels)

    def noting(engine, launchers):
        kernels = build(engine, launchers)
        tiled.extend(kernel for kernel, launch in kernels.values() if launch.name == "gemm")
        return kernels

    tiled, build = [], OpenCLEngine._kernels
    monkeypatch.setattr(OpenCLEngine, "_kernels", noting)
    monkeypatch.setattr(segment, "enqueue_all", refusing)
    assert "OUT_OF_RESOURCES" in steps(device, convolution(), backend="libdnn")[0].refused["libdnn"]


def test_a_tuned_choice_that_is_miscompiled_gives_way(device, corrupt):
    tuned = tiles_for(device._path().limits)[-1]
    winners = {"conv 2x8x12x12 16x8x3x3s 16s to 2x16x12x12 " + GEOMETRY: f"libdnn/gemm {tuned}"}
    tuning_files.store(device._path(), winners)
    corrupt("libdnn/gemm.cl", spoiling_stores(" && ".join(f"{name} == {n}" for name, n in tuned.defines.items())))
    assert WRONG in steps(device, convolution())[0].refused["libdnn"]


def test_the_opencl_backend_uses_no_tiled_kernel(device):
    layers = ac.Sequential(convolution(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(576, 128))
    x, (fresh, compiled) = normal(64, 8, 12, 12), restarted(device)
    assert {row.backend for row in ac.Session(layers, fresh, backend="opencl").explain(x)} == {"opencl"}
    assert not [each for each in compiled if "libdnn" in str(each)]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("opencl/convolution.cl", "sum += part", "sum -= part"),
        ("opencl/map.cl", "[reduction], value)", "[reduction], -value)"),
    ],
    ids=["convolution", "reduction"],
)
def test_a_miscompiled_plain_kernel_is_an_error_and_auto_takes_the_cpu(device, corrupt, monkeypatch, file, old, new):
    monkeypatch.setattr(discovery, "GPUDevice", ac.OpenCLDevice)
    monkeypatch.setattr(discovery, "opencl_devices", lambda: [device])
    assert ac.Session(convolution(), "auto").devices == (device,)
    corrupt(file, old=old, new=new)
    monkeypatch.setattr(opencl_engines, "_engines", {})
    with pytest.raises(ac.DeviceError, match=f'devices="cpu".*{file} {WRONG}') as error:
        ac.Session(convolution(), device, backend="opencl").run(X)
    assert "backend" not in str(error.value)
    assert ac.Session(convolution(), "auto").devices == (ac.CPUDevice(),)


def test_verdicts_are_cached_until_the_source_changes_and_a_bad_cache_costs_only_time(device, corrupt, cache, tested):
    def backend_and_whether_tested():
        tested.clear()
        return steps(device, convolution(), backend="libdnn")[0].backend, bool(tested)

    assert [backend_and_whether_tested() for _ in range(2)] == [("libdnn", True), ("libdnn", False)]
    corrupt("libdnn/gemm.cl", spoiling_stores())
    assert [backend_and_whether_tested() for _ in range(2)] == [("opencl", True), ("opencl", False)]
    for file in (cache / "verified").iterdir():
        file.write_bytes(file.read_bytes().replace(WRONG.encode(), b"")[:-1] + b" ")
    assert backend_and_whether_tested() == ("opencl", True)
    (cache / "verified").rename(cache / "moved")
    (cache / "verified").touch()
    assert backend_and_whether_tested() == ("opencl", True)


CRASH = "if (get_local_id(0) < 1000) *(volatile __global int*)(8L * get_local_id(0)) = 1;\n  const Tile tile ="
CRASHING = f"""
import numpy as np, anyconv as ac
from anyconv.backends.opencl.runtime import source
source.texts["libdnn/gemm.cl"] = source._read("libdnn/gemm.cl").replace("const Tile tile =", {CRASH!r})
layer, x = ac.layers.Conv2d(8, 8, 1), np.ones((1, 8, 4, 4), np.float32)
session = ac.Session(layer, "opencl", backend="libdnn")
np.testing.assert_allclose(session.run(x), ac.Session(layer).run(x), atol=1e-5)
print(session.explain(x))
"""


@pytest.fixture
def cpu_device(device):
    if not isinstance(device, ac.CPUDevice):
        pytest.skip("a stray write is only for a CPU")
    return device


def test_an_unproven_driver_is_tested_in_a_child_whose_crash_is_survived(cpu_device, corrupt, monkeypatch, tested):
    monkeypatch.setattr(verifier, "_STABLE_PLATFORMS", ())
    corrupt("libdnn/gemm.cl", old="const Tile tile =", new=CRASH)
    (row,) = steps(cpu_device, nn.Conv2d(8, 8, 1), backend="libdnn")
    assert "gemm.cl crashes the driver" in row.refused["libdnn"]
    assert not tested


def test_a_crash_in_the_process_itself_is_not_repeated(cpu_device):
    if cpu_device.queue.device.platform.name not in verifier._STABLE_PLATFORMS:
        pytest.skip("this driver is tested in a child")
    first, second = (
        subprocess.run([sys.executable, "-c", CRASHING], capture_output=True, text=True, check=False) for _ in range(2)
    )
    assert first.returncode
    assert "gemm.cl crashes the driver" in second.stdout, second.stderr


def test_a_test_that_was_interrupted_condemns_nothing(device, no_children, monkeypatch):
    def interrupted(engine, test):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(known_answer, "_passes", interrupted)
        steps(device, convolution(), backend="libdnn")
    monkeypatch.setattr(sys, "executable", os.devnull)  # nor does a child that cannot start
    assert steps(device, convolution(), backend="libdnn")[0].backend == "libdnn"
