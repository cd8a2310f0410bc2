"""Integer tensors of every width, against Python's own integers, and quantized files against ONNX Runtime."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import anyconv as ac
import onnx
from anyconv import onnx_backend
from onnx_oracle import build, node, normal, runtime, saved, shaped, typed

TYPES = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
RULES = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: math.trunc(Fraction(a, b)),
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
}


def run(op, *arrays, **attrs):
    return onnx_backend.run_node(node(op, " ".join(f"x{i}" for i in range(len(arrays))), **attrs), arrays)[0]


def wrapped(value, dtype):
    limits = np.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_arithmetic_keeps_every_bit_and_wraps_around(dtype):
    limits = np.iinfo(dtype)
    left, right = [limits.max, limits.max - 1, limits.min, 7, 0], [limits.max - 1, wrapped(-3, dtype), 2]
    a, b = np.array(left, dtype)[:, None], np.array(right, dtype)
    for op, rule in RULES.items():
        expected = np.array([[wrapped(rule(x, y), dtype) for y in right] for x in left], dtype)
        np.testing.assert_array_equal(run(op, a, b), expected, strict=True, err_msg=op)
    assert run("Less", a, b).tolist() == [[x < y for y in right] for x in left]
    assert run("ArgMax", a).item() == 0
    assert run("ArgMin", a).item() == 2
    assert run("Sign", a).ravel().tolist() == [(x > 0) - (x < 0) for x in left]
    assert run("Pad", b, [1, 0], b[0]).tolist() == [right[0], *right]
    assert run("Transpose", np.hstack([a, a])).tolist() == [left, left]
    assert run("Cast", a, to=1).ravel().tolist() == [float(np.float32(x)) for x in left]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sums_products_and_powers_are_exact(dtype):
    big = np.iinfo(dtype).max // 3
    x = np.array([[big, -7, 3], [1, big, -2]], dtype)
    rows = x.tolist()
    assert run("ReduceProd", x, [1], keepdims=0).tolist() == [wrapped(math.prod(row), dtype) for row in rows]
    assert run("ReduceMean", -x, [1], keepdims=0).tolist() == [-(sum(row) // 3) for row in rows]
    assert run("MatMul", x[0], x[1]).item() == wrapped(sum(map(operator.mul, *rows)), dtype)
    bases, exponents = np.array([3, -1, 2, -5], dtype), np.array([19, -3, -1, 0], dtype)
    assert run("Pow", bases, exponents).tolist() == [3**19, -1, 0, 1]


def steps(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def test_integer_convolutions_and_products_are_exact_beyond_float32():
    x, weight = steps(np.uint8, 2, 160, 7, 6) | 192, steps(np.uint8, 4, 80, 3, 3) | 192
    stored = {"w": weight, "zero": np.uint8(3), "matrix": weight.reshape(-1, 3)}
    nodes = [
        node("ConvInteger", "x w zero zero", group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]),
        node("Reshape", "x shape", "rows"),
        node("MatMulInteger", "rows matrix zero", "z"),
    ]
    model = build(nodes, {"x": x.shape}, "y z", {**stored, "shape": [-1, 960]})
    model = typed(model, x=np.uint8, y=np.int32, z=np.int32)
    for found, expected in zip(ac.Session(model).run(x), runtime(model)(x), strict=True):
        assert expected.max() > 2**24
        np.testing.assert_array_equal(found, expected, strict=True)


QUANTIZED = {
    "scale": np.float32(0.03),
    "zero": np.uint8(120),
    "w": steps(np.int8, 8, 8, 3, 3) // 2,  # see test_misleading_oracles.py
    "scales": np.linspace(5e-4, 2e-3, 8, dtype=np.float32),
    "zeros": np.zeros(8, np.int8),
    "b": steps(np.int16, 8).astype(np.int32),
}
BETWEEN = {
    "pairs": [
        node("DequantizeLinear", "q scale zero", "real"),
        node("DequantizeLinear", "w scales zeros", "weight", axis=0),
        node("Conv", "real weight", "sums", pads=[1] * 4),
        node("QuantizeLinear", "sums scale zero", "r"),
    ],
    "operators": [node("QLinearConv", "q scale zero w scales zeros scale zero b", "r", pads=[1] * 4)],
}


def quantized(kind):
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        *BETWEEN[kind],
        node("MaxPool", "r", "pooled", kernel_shape=[2, 2]),
        node("Flatten", "pooled", "flat"),
        node("DequantizeLinear", "flat scale zero"),
    ]
    return shaped(build(nodes, {"x": ("n", 8, 9, 9)}, stored=QUANTIZED), y=("n", 512))


@pytest.mark.parametrize("kind", BETWEEN)
def test_a_quantized_network_runs_on_the_float_kernels_within_one_step(kind, place):
    x, session = normal(2, 8, 9, 9), place.session(quantized(kind))
    differences = np.abs(session.run(x) - runtime(quantized(kind))(x)) / QUANTIZED["scale"]
    assert differences.max() < 1.01
    assert differences.mean() < 0.01
    assert all(row.backend for row in session.explain(x))  # no NumPy step


@pytest.mark.parametrize("kind", BETWEEN)
def test_a_quantized_network_is_saved_as_it_was(kind, tmp_path):
    x, path = normal(2, 8, 9, 9), saved(ac.load(quantized(kind)), tmp_path)
    np.testing.assert_array_equal(runtime(path)(x), runtime(quantized(kind))(x))


# The inputs and attributes of ONNX Runtime's own operators. Q stands for a quantized tensor, its scale and zero point.
MICROSOFT = {
    "QLinearAdd": ("Q other fine low coarse low", {}),
    "QLinearMul": ("Q other fine low coarse zero", {}),
    "QLinearSigmoid": ("Q fine low", {}),
    "QLinearLeakyRelu": ("Q scale low", {"alpha": 0.2}),
    "QLinearGlobalAveragePool": ("Q fine zero", {"channels_last": 0}),
    "QLinearAveragePool": ("Q fine zero", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "count_include_pad": 1}),
    "QLinearSoftmax": ("Q fine none", {"axis": 1, "opset": 13}),
    "QLinearSoftmax of all later axes": ("Q fine none", {"axis": 2, "opset": 11}),
    "QLinearConcat": ("coarse zero Q other fine low", {"axis": 1}),
    "QLinearWhere": ("mask Q other fine low coarse zero", {}),
    "QGemm": ("flat scale zero matrix scales zeros b coarse zero", {"transB": 1, "alpha": 0.5}),
}


@pytest.mark.parametrize("op", MICROSOFT)
def test_what_onnx_runtimes_quantizer_writes_runs_and_is_saved_in_standard_operators(op, tmp_path):
    inputs, attrs = MICROSOFT[op]
    x = normal(2, 3, 4, 5)
    stored = {**QUANTIZED, "other": steps(np.uint8, *x.shape), "matrix": steps(np.int8, 8, 60) // 2, "mask": x > 0.3}
    stored |= {"fine": np.float32(1 / 256), "coarse": np.float32(0.05), "low": np.uint8(9), "none": np.uint8(0)}
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        node("Flatten", "q", "flat"),
        node(op.split()[0], inputs.replace("Q", "q scale zero"), "r", domain="com.microsoft", **attrs),
        node("Cast", "r", to=1),
    ]
    model = build(nodes, {"x": x.shape}, stored=stored)
    model.opset_import.add(domain="com.microsoft", version=1)
    expected = runtime(model)(x)
    assert len(np.unique(expected)) > 4
    for found in ac.Session(model).run(x), runtime(saved(ac.load(shaped(model, y=expected.shape)), tmp_path))(x):
        np.testing.assert_allclose(found, expected, atol=1, strict=True)


def test_gradients_pass_through_rounding_but_not_through_saturation():
    nodes = [node("QuantizeLinear", "x scale zero", "q"), node("DequantizeLinear", "q scale zero")]
    session = ac.Session(build(nodes, {"x": (4,)}, stored=QUANTIZED))
    grads = session.gradients(np.float32([-9, -1, 0.2, 9]), loss=lambda y, _: y.sum(), wrt=["x"])[1]
    np.testing.assert_allclose(grads["x"], [0, 1, 1, 0], rtol=1e-6)


def test_a_float_weight_that_the_file_quantizes_is_trained():
    nodes = [
        node("QuantizeLinear", "float scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "weight"),
        node("MatMul", "x weight"),
    ]
    session = ac.Session(build(nodes, {"x": (1, 2)}, stored={**QUANTIZED, "float": normal(2, 3)}))
    grads = session.gradients(np.float32([[2, 5]]), loss=lambda y, _: y.sum())[1]
    assert list(grads) == ["float"]
    np.testing.assert_allclose(grads["float"], [[2] * 3, [5] * 3], rtol=1e-6)


def taking(dtype):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return ac.load(build([node("Identity", "x")], {"x": (2,)}, dtype=kind))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [*(("uint8", value) for value in (0.5, 300, 300.0, np.nan, -1)), ("int64", 1.5), ("int32", 2**40), ("bool", 255)],
)
def test_an_input_that_its_declared_type_cannot_hold_is_an_error(dtype, value, place):
    session, good = place.session(taking(dtype)), np.array([0, 1], type(value))
    assert session.run(good).tolist() == [0, 1]
    with pytest.raises(ac.ShapeError, match=f'takes {dtype} as its input "x".*got {value}'):
        session.run(np.array([0, value]))


@pytest.mark.parametrize("bad", [0.3, 200, np.nan])
def test_so_is_one_that_a_layer_computes(bad):
    session = ac.Session(ac.Sequential(ac.layers.LeakyReLU(-2), taking("uint8")))
    assert session.run([-100.0, 7]).tolist() == [200, 7]
    with pytest.raises(ac.ShapeError, match="holds only whole numbers from 0 to 255"):
        session.run([-bad, 7])
