"""Dynamically quantized files on OpenCL, where the range and the rounding are fused into the layers."""

import numpy as np
import pytest

import anyconv as ac
from anyconv.backends.opencl.runtime import limits, source, verifier
from backends.opencl.rig import real_or_emulated_tensor_cores
from hardware.rig import restarted
from onnx_oracle import build, node, normal, runtime

pytestmark = pytest.mark.usefixtures("quick_builds")

RNG = np.random.default_rng(0)
X = normal(2, 4, 12, 12)
WEIGHTS = {
    "first": (32, 4, 1, 1),
    "depthwise": (32, 1, 3, 3),
    "strided": (16, 32, 3, 3),
    "shortcut": (16, 32, 1, 1),
    "wide": (16, 24),
    "narrow": (24, 8),
}
STORED = {name: RNG.integers(0, 256, shape, np.uint8) for name, shape in WEIGHTS.items()} | {
    "zero": np.uint8(125),
    "scale": np.float32(0.003),
    "scales": np.linspace(1e-3, 4e-3, 24, dtype=np.float32),
}


@pytest.fixture
def gpu(device, monkeypatch):
    """The device as a GPU, whose layers round their input themselves."""
    monkeypatch.setattr(limits, "is_gpu", lambda device: True)
    monkeypatch.setattr(verifier, "_STABLE_PLATFORMS", (device.queue.device.platform.name,))  # mocks reach no child
    return restarted(device)[0]


def quantized(x):
    return node("DynamicQuantizeLinear", x, f"{x}_steps {x}_scale {x}_zero")


def layer(x, weight, y, op="ConvInteger", scale="scale", **attrs):
    """As ONNX Runtime's quantizer spells it."""
    return [
        node("Mul", f"{x}_scale {scale}", f"{y}_unit"),
        node(op, f"{x}_steps {weight} {x}_zero zero", f"{y}_sums", **attrs),
        node("Cast", f"{y}_sums", f"{y}_floats", to=1),
        node("Mul", f"{y}_floats {y}_unit", y),
    ]


FIRST = [quantized("x"), *layer("x", "first", "a"), node("Relu", "a", "b"), quantized("b")]
SHORT = build([*FIRST, *layer("b", "shortcut", "y")], {"x": X.shape}, stored=STORED)
LONG = build(
    [
        *FIRST,
        *layer("b", "depthwise", "c", group=32, pads=[1] * 4),
        quantized("c"),
        *layer("c", "strided", "d", strides=[2, 2], pads=[1] * 4),
        *layer("c", "shortcut", "e", strides=[2, 2]),
        node("Add", "d e", "f"),
        node("Transpose", "f", "g", perm=[0, 2, 3, 1]),
        quantized("g"),
        *layer("g", "wide", "h", "MatMulInteger", "scales"),
        node("Relu", "h", "i"),
        quantized("i"),
        *layer("i", "narrow", "y", "MatMulInteger"),
    ],
    {"x": X.shape},
    stored=STORED,
)


def assert_within_ties(found, expected):
    """A value that rounds the other way moves a few results, by about a step of the 255."""
    errors = np.abs(found - expected) / np.abs(expected).max().clip(1e-30)
    assert errors.max() < 0.01
    assert np.median(errors) < 1e-6


@pytest.mark.parametrize("kind", ["device", "gpu"])
def test_each_run_has_its_own_range_as_in_onnx_runtime(request, kind):
    session, theirs = ac.Session(LONG, request.getfixturevalue(kind)), runtime(LONG)
    for x in (X, 70 * X - 90, np.abs(X) / 1e4, np.zeros_like(X)):
        assert_within_ties(session.run(x), theirs(x))


def test_tensor_cores_sum_the_integers_in_a_float32_session(device, gpu, monkeypatch):
    cores = real_or_emulated_tensor_cores(device._path(), monkeypatch)
    session, theirs = ac.Session(LONG, restarted(device, tensor_cores=cores)[0], backend="libdnn"), runtime(LONG)
    gemms = [row for row in session.explain(X) if row.op in ("conv", "matmul") and "depthwise" not in row.algorithm]
    assert [row.algorithm.split()[2] for row in gemms] == ["tf32"] * 5
    for x in (X, 70 * X - 90):
        assert_within_ties(session.run(x), theirs(x))


def test_only_the_input_takes_passes_of_its_own(device, gpu):
    rows = ac.Session(LONG, restarted(device, tensor_cores=())[0], backend="libdnn").explain(X)
    assert [
        row.algorithm
        for row in rows
        if row.backend == "opencl" and row.op not in ("reduce", "reorder", "upload", "download")
    ] == [
        "reduction",
        "elementwise",
    ]
    assert sum(row.op == "reduce" and "dynamic_quantize" in row.fused and row.backend == "libdnn" for row in rows) == 4


def test_a_nan_reaches_all_results_and_a_subnormal_scale_makes_none(gpu):
    session, x = ac.Session(SHORT, gpu), X.copy()
    x[1, 2, 3, 4] = np.nan
    assert np.isnan(session.run(x)).all()
    assert np.abs(session.run(X * np.float32(1e-38))).max() < 1e-36


@pytest.mark.faulty_driver
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("libdnn/range.cl", "atomic_max(", "atomic_min("),
        ("libdnn/fetch.cl", "    PROLOGUE\n", "#undef nearest\n#define nearest trunc\n PROLOGUE\n"),
        ("libdnn/fetch.cl", "    PROLOGUE\n", "#define smaller(a, b) a\n PROLOGUE\n#undef smaller\n"),
    ],
    ids=["range", "rounding", "saturation"],
)
def test_a_known_answer_test_finds_a_miscompiled_part(gpu, monkeypatch, tmp_path, file, old, new):
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(source.texts, file, source._read(file).replace(old, new))
    session = ac.Session(SHORT, gpu, backend="libdnn")
    assert any("gives wrong values" in row.refused.get("libdnn", "") for row in session.explain(X))
    assert_within_ties(session.run(X), runtime(SHORT)(X))
