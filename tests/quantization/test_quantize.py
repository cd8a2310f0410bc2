import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import anyconv as ac
import onnx
from anyconv import layers as nn
from onnx_oracle import build, node, normal
from quantization.small_networks import Mixer, Mobile, Residual, distance, images, in_onnx_runtime, operators, run

CALIBRATION, HELD_OUT = images(32), images(16, seed=1)


@pytest.fixture(scope="module", params=[Residual, Mobile, Mixer])
def case(request, tmp_path_factory):
    model, path = request.param(), tmp_path_factory.mktemp("int8") / "model.onnx"
    quantized = ac.quantize(model, CALIBRATION)
    ac.save(quantized, path)
    return model, quantized, path


def small():
    ac.seed(0)
    return ac.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1))


def test_the_outputs_stay_close_at_any_size(case):
    model, quantized, _ = case
    assert (quantized.report.int8_share, quantized.report.float_layers) == (1, {})
    for x in (HELD_OUT, images(3, seed=2, side=12)):
        assert 1e-4 < distance(run(quantized, x), run(model, x)) < 0.05


def test_the_report_tells_how_far_the_outputs_moved(case):
    model, quantized, _ = case
    before, after, report = run(model, CALIBRATION), run(quantized, CALIBRATION), quantized.report
    assert report.errors == {"output": pytest.approx(distance(after, before), rel=0.02)}
    assert report.agreement == (np.mean(before.argmax(1) == after.argmax(1)) if before.ndim == 2 else None)
    assert f'On 32 calibration samples:\n  "output" moved by {report.errors["output"]:.1%}' in str(report)


def test_onnx_runtime_computes_the_same_with_its_integer_kernels(case, tmp_path):
    _, quantized, path = case
    onnx.checker.check_model(path, full_check=True)
    expected = run(quantized, HELD_OUT)
    assert distance(in_onnx_runtime(path, HELD_OUT), expected) < 0.005  # a tie may round the other way
    assert distance(in_onnx_runtime(path, HELD_OUT, tmp_path / "fused.onnx"), expected) < 0.01
    assert not {"Conv", "FusedConv", "Gemm", "MatMul"} & operators(tmp_path / "fused.onnx").keys()


@pytest.mark.parametrize("norm", [nn.InstanceNorm3d(8), nn.GroupNorm(2, 8), nn.BatchNorm3d(8)], ids=repr)
def test_a_network_on_volumes_runs_in_onnx_runtime(norm, tmp_path):
    ac.seed(0)
    model = ac.Sequential(nn.Conv3d(2, 8, 3), norm, nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(8, 4, 1))
    volumes, path = normal(8, 2, 6, 6, 8), tmp_path / "int8.onnx"
    quantized = ac.quantize(model, volumes)
    ac.save(quantized, path)
    assert distance(run(quantized, volumes), run(model, volumes)) < 0.05
    assert distance(in_onnx_runtime(path, volumes), run(quantized, volumes)) < 0.005


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(8), nn.GroupNorm(2, 8)], ids=repr)
def test_a_normalization_stays_whole_and_takes_means_that_calibration_did_not_see(norm):
    ac.seed(0)
    model = ac.Sequential(nn.Conv2d(3, 8, 1), norm, nn.Conv2d(8, 4, 1))
    quantized, brighter = ac.quantize(model, 2 * normal(16, 3, 16, 16)), normal(4, 3, 16, 16) + 1
    assert distance(run(quantized, brighter), run(model, brighter)) < 0.1
    assert "group_norm" in [row.op for row in ac.Session(quantized).explain(brighter)]


def test_a_saved_model_loads_with_the_same_weights_and_outputs(case, tmp_path):
    _, quantized, path = case
    loaded = ac.load(path)
    assert loaded.state_dict().keys() == quantized.state_dict().keys()
    assert distance(run(loaded, HELD_OUT), run(quantized, HELD_OUT)) < 1e-6
    ac.save(loaded, tmp_path / "again.onnx")
    first, second = (
        {each.name: each for each in onnx.load(it).graph.initializer} for it in (path, tmp_path / "again.onnx")
    )
    assert first == second


def test_activations_stay_in_8_bits_through_pooling_add_and_concat(tmp_path):
    model = Residual(width=64)
    ac.save(model, tmp_path / "float.onnx", input_shapes=[(1, 3, 8, 8)])
    ac.save(ac.quantize(tmp_path / "float.onnx", CALIBRATION), tmp_path / "int8.onnx")
    assert (tmp_path / "int8.onnx").stat().st_size < 0.28 * (tmp_path / "float.onnx").stat().st_size
    in_onnx_runtime(tmp_path / "int8.onnx", HELD_OUT[:1], tmp_path / "fused.onnx")
    once = ("QuantizeLinear", "MaxPool", "QLinearAdd", "QLinearConcat", "QLinearGlobalAveragePool", "QGemm")
    found = operators(tmp_path / "fused.onnx")
    assert [found[op] for op in ("QLinearConv", "DequantizeLinear", *once)] == [4, 0, *[1] * len(once)]


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_fit_trains_the_master_weights_and_leaves_the_float_model_alone(is_reloaded, tmp_path):
    model, path = small(), tmp_path / "int8.onnx"
    original, quantized = model.state_dict(), ac.quantize(model, CALIBRATION)
    if is_reloaded:
        ac.save(quantized, path)
        quantized = ac.load(path)
    start, targets = quantized.state_dict(), 0.5 * run(model, CALIBRATION)
    assert start.keys() == original.keys()
    options = {"loss": ac.losses.MSE(), "optimizer": ac.optim.Adam(lr=0.01), "batch_size": 8}
    losses = ac.Session(quantized).fit(CALIBRATION, targets, epochs=10, **options)["loss"]
    assert losses[-1] < 0.1 * losses[0]
    assert not any(np.array_equal(array, start[name]) for name, array in quantized.state_dict().items())
    assert all(np.array_equal(array, original[name]) for name, array in model.state_dict().items())
    ac.save(quantized, path)
    assert distance(in_onnx_runtime(path, HELD_OUT), run(quantized, HELD_OUT)) < 0.005


def test_it_stays_int8_inside_another_model_in_float16_and_through_pickle(tmp_path):
    quantized = pickle.loads(pickle.dumps(ac.quantize(small(), CALIBRATION)))
    outer, path = ac.Sequential(quantized, nn.Tanh()), tmp_path / "outer.onnx"
    ac.save(outer, path, input_shapes=[("batch", 3, 8, 8)], dtype="float16")
    types = {each.name: each.data_type for each in onnx.load(path).graph.initializer}
    assert (types["0.0.weight"], types["0.0.bias"]) == (onnx.TensorProto.INT8, onnx.TensorProto.INT32)
    assert distance(in_onnx_runtime(path, HELD_OUT), np.tanh(run(quantized, HELD_OUT))) < 0.005


def test_every_form_of_data_gives_the_same_model():
    x, labels = CALIBRATION[:6], np.arange(6)
    expected = run(ac.quantize(small(), x), HELD_OUT)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(labels)), 4)
    for data in ({"input": x}, x.astype(float), loader, (x[i : i + 2] for i in (0, 2, 4)), [(x, labels)]):
        np.testing.assert_array_equal(run(ac.quantize(small(), data), HELD_OUT), expected)


def test_memory_does_not_grow_with_the_data():
    batches = (images(8, seed, side=32) for seed in range(500))  # 49 MB
    model = small()
    ac.quantize(model, CALIBRATION)  # so that imports do not count
    tracemalloc.start()
    try:
        report, peak = ac.quantize(model, batches).report, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (report.samples, peak < 10e6) == (128, True)


def test_a_pytorch_module_with_two_inputs_and_a_shared_layer():
    class Siamese(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 4, 3)

        def forward(self, a, b):
            scores = (self.conv(a) - self.conv(b)).mean((2, 3))
            return scores, scores.argmax(1)

    torch.manual_seed(0)
    module, a, b = Siamese(), HELD_OUT[:8], HELD_OUT[8:]
    quantized = ac.quantize(module, (CALIBRATION, CALIBRATION[::-1]))
    assert quantized.report.int8_share == 1
    assert distance(run(quantized, a, b)[0], module(torch.tensor(a), torch.tensor(b))[0].detach().numpy()) < 0.05


def test_a_file_with_a_fixed_batch(tmp_path):
    ac.save(small(), tmp_path / "four.onnx", input_shapes=[(4, 3, 8, 8)])
    quantized = ac.quantize(tmp_path / "four.onnx", CALIBRATION[:30])
    assert distance(run(quantized, HELD_OUT[:4]), run(small(), HELD_OUT[:4])) < 0.05


def after_a_convolution(*nodes):
    stored = {
        "first": normal(4, 3, 3, 3),
        "second": normal(4, 4, 1, 1),
        "mask": np.float32([[[0]]] * 3 + [[[-np.inf]]]),
    }
    return build([node("Conv", "x first", "a"), *nodes], {"x": ("batch", 3, 8, 8)}, stored=stored)


def test_an_infinite_derivative_is_no_obstacle():
    model = after_a_convolution(node("Relu", "a", "b"), node("Sqrt", "b", "c"), node("Conv", "c second"))
    assert distance(run(ac.quantize(model, CALIBRATION), HELD_OUT), run(model, HELD_OUT)) < 0.1


def test_the_report_leaves_out_infinite_outputs():
    model = after_a_convolution(node("Tanh", "a", "b"), node("Add", "b mask"))
    quantized = ac.quantize(model, CALIBRATION)
    moved = distance(run(quantized, CALIBRATION)[:, :3], run(model, CALIBRATION)[:, :3])
    assert quantized.report.errors == {"y": pytest.approx(moved, rel=0.02)}


def scaled(*factors):
    return images(len(factors)) * np.array(factors, np.float32)[:, None, None, None]


@pytest.mark.parametrize("factors", [[1e-3] * 6 + [1] * 4, [0] * 9 + [1], 4.0 ** np.arange(10), [1] * 9 + [1e-4]])
def test_quiet_samples_beside_loud_ones_are_typical_data(factors):
    assert ac.quantize(small(), scaled(*factors)).report.samples == 10


def with_nan():
    x = images(40)
    x[37, 1, 2, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data, got None"),
        ("photos", "needs calibration data, got str"),
        ([], "no samples in the calibration data"),
        (images(0), "no samples in the calibration data"),
        (with_nan(), "Sample 37 of the calibration data has a NaN"),
        (np.split(with_nan(), 4), "Sample 37 of the calibration data has a NaN"),
        (images(4).transpose(0, 2, 3, 1), "does not fit the model.*3 input channels"),
        ([images(1), images(1)[:, :2]], "does not fit the model.*3 input channels"),
        (list(images(4)), "also those in a list, are batches"),
        ((images(4), np.arange(4)), "has 2 arrays. It needs no labels"),
        ((images(4), images(3)), "as many samples"),
        (scaled(255, 1, 1, 1), "in 1 of 4 samples"),
        (scaled(*[1] * 36, 255, 255, 1e5, 255), "in 1 of 40 samples"),
        (scaled(*[1] * 36, *[255] * 4), "in 4 of 40 samples"),
        (np.zeros_like(images(4)), "one value throughout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calibration_data_is_refused(data, message):
    with pytest.raises(ac.ShapeError, match=message):
        ac.quantize(small(), data)


def test_a_model_that_cannot_be_quantized_is_refused():
    broken = small()
    broken[0].bias.data = [0, np.inf, 0, 0]
    for model, message in (
        (nn.ReLU(), "no convolution or linear layer"),
        (after_a_convolution(node("Shape", "a", "b"), node("Cast", "b", to=1)), "nothing to quantize"),
        (ac.quantize(small(), CALIBRATION), "quantized already"),
        (broken, "float model has a NaN or an infinity"),
    ):
        with pytest.raises(ac.ModelError, match=message):
            ac.quantize(model, CALIBRATION)
