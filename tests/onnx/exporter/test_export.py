import gc
import weakref
from functools import reduce

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import anyconv as ac
import onnx
from anyconv import layers, ops
from anyconv.onnx.exporter import writer
from onnx_oracle import assert_close, normal, runtime, saved

DYNAMIC = [("batch", 4, "height", "width")]
SHAPES = [(1, 4, 9, 14), (3, 4, 23, 8)]


class Function(ac.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def named(function):
    return ac.Sequential({"first": layers.Identity(), "culprit": Function(function)})


# Each works on Edges and on PyTorch's tensors; `f` is ac.ops or torch.nn.functional.
SIZE_ARITHMETIC = {
    "flatten": lambda f, x: x.reshape(x.shape[0], -1),
    "merge": lambda f, x: x.flatten(2).transpose(1, 2),
    "shuffle": lambda f, x: x.reshape(x.shape[0], 2, x.shape[1] // 2, *x.shape[2:]).transpose(1, 2).reshape(x.shape),
    "crop": lambda f, x: x[:, :, x.shape[2] // 4 : x.shape[2] - 1, ::2],
    "last-row": lambda f, x: x[:, :, x.shape[2] - 1],
    "mean": lambda f, x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]),
    "pad-to-8": lambda f, x: f.pad(x, (0, -x.shape[3] % 8, 0, -(-x.shape[2] // 8) * 8 - x.shape[2])),
    "replicate-to-4": lambda f, x: f.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4), "replicate"),
    "halved-8-times": lambda f, x: x * reduce(lambda size, _: (size + size % 2) // 2, range(8), x.shape[2] * 100),
    "adaptive": lambda f, x: f.adaptive_avg_pool2d(x, (7, 10)),
    "adaptive-one-axis": lambda f, x: f.adaptive_avg_pool2d(x, (None, 3)),
    "adaptive-to-half": lambda f, x: f.adaptive_avg_pool2d(x, (x.shape[2] // 2, 1)),
    "same-shapes": lambda f, x: x + f.relu(x) if f.relu(x).shape == x.shape else x,
    "fixed-branch": lambda f, x: f.relu(x) if f.relu(x).shape[1] > 3 else x,
    "ceil-mode": lambda f, x: f.max_pool2d(x, 2, 2, 1, ceil_mode=True),
}


@pytest.mark.parametrize("name", SIZE_ARITHMETIC)
def test_sizes_that_forward_reads_stay_dynamic(name, tmp_path):
    function = SIZE_ARITHMETIC[name]
    model = Function(lambda x: function(ops, x))
    path = saved(model, tmp_path, input_shapes=DYNAMIC)
    for shape in SHAPES:
        x = normal(*shape)
        expected = function(F, torch.from_numpy(x)).numpy()
        assert_close(runtime(path)(x), expected)
        assert_close(ac.Session(path).run(x), expected)
    assert_close(runtime(saved(model, tmp_path, input_shapes=[x.shape]))(x), expected)
    assert not ac.load(path).state_dict()


LAYERS = [
    ("Conv2d", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}),
    ("Conv2d", (4, 6, 2), {"padding": "same", "padding_mode": "circular"}),
    ("ConvTranspose2d", (4, 2, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ("BatchNorm2d", (4,), {"affine": False}),
    ("BatchNorm2d", (4,), {"track_running_stats": False}),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": False}),
    ("MaxPool2d", (3, 2, 1, 2), {}),
    ("LayerNorm", (8,), {}),
    ("Linear", (8, 3), {}),
    ("Softmax", (1,), {}),
    ("LogSoftmax", (-1,), {}),
    *((name, (), {}) for name in ("ReLU6", "SiLU", "GELU", "Hardswish", "Hardsigmoid", "LeakyReLU", "Tanh")),
    *((name, (), {}) for name in ("Dropout", "Flatten", "Identity")),
]


@pytest.mark.parametrize(("name", "arguments", "options"), LAYERS)
def test_a_layer_exports_what_pytorch_computes(name, arguments, options, tmp_path):
    ours, theirs = (getattr(library, name)(*arguments, **options) for library in (layers, torch.nn))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    x = normal(3, 4, 11, 8)
    path = saved(ours, tmp_path, input_shapes=[("batch", 4, "height", 8)])
    assert_close(runtime(path)(x), theirs.eval()(torch.from_numpy(x)).detach().numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(int(x.shape[0]), -1),
        lambda x: x * (1 / x.shape[2]),
        lambda x: x + np.arange(x.shape[3]),
        lambda x: ops.avg_pool2d(x, x.shape[2:]),
        lambda x: ops.cat([x[index : index + 1] for index in range(x.shape[0])]),
        lambda x: -x if x.shape[2] > 100_000 else x,
        lambda x: -x if x.shape[2] // 100_000 else x,
        lambda x: -x if x.shape[2] == 777 else x,
        lambda x: -x if int(x.shape[2]) == 777 else x,
        lambda x: -x if x.shape[2] / 2 > 100_000 else x,
        lambda x: -x if x.shape[2] * 0.5 > 100_000 else x,
        lambda x: -x if 0.5 * x.shape[2] > 100_000 else x,
        lambda x: -x if np.prod(x.shape[2:]) == 777 else x,
        lambda x: -x if len(range(x.shape[2])) == 777 else x,
        lambda x: -x if x.shape[2] in {777, 778} else x,
        lambda x: -x if x.shape[2] >> 20 else x,
        lambda x: -x if x.shape[0] == 1 else x,
        lambda x: ops.pad(x, (0, 1)) if x.shape[3] % 2 else x,
        lambda x: x[:, :, : min(x.shape[2], 50_000)],
    ],
)
def test_a_size_that_is_baked_in_or_branched_on_names_its_layer(function, tmp_path):
    with pytest.raises(ac.ShapeError, match='Function "culprit"'):
        ac.save(named(function), tmp_path / "m.onnx", input_shapes=DYNAMIC)
    assert not list(tmp_path.iterdir())
    saved(named(function), tmp_path, input_shapes=[SHAPES[0]])


def test_a_fixed_size_may_become_a_plain_number(tmp_path):
    model, x = Function(lambda x: ops.relu(x) * int(ops.relu(x).shape[1]) ** -0.5), normal(*SHAPES[0])
    assert_close(runtime(saved(model, tmp_path, input_shapes=DYNAMIC))(x), np.maximum(x, 0) / 2)


def test_a_fixed_size_serves_wherever_an_int_does(tmp_path):
    def function(x):
        size = ops.relu(x).shape[1]
        assert isinstance(size, int)
        numbers = [0.5 * size, size**0.5, 2**size, np.prod((size, size)), np.float32(2) * size, size * np.int64(2)]
        numbers += [len([0] * size), {4: 1}[size], size.bit_length(), int(f"{size:02d}"), np.ones(size).sum()]
        return x * float(sum(numbers))

    x = normal(*SHAPES[0])
    assert_close(runtime(saved(Function(function), tmp_path, input_shapes=DYNAMIC))(x), x * 68)


@pytest.mark.parametrize("shapes", [DYNAMIC, SHAPES[:1]])
def test_a_nan_stays_in_its_windows_of_a_saved_adaptive_pool(shapes, tmp_path):
    x = normal(*SHAPES[0])
    x[0, 0, 2, 3], x[0, 1, 8, 13] = np.nan, np.inf
    path = saved(layers.AdaptiveAvgPool2d((4, 5)), tmp_path, input_shapes=shapes)
    expected = F.adaptive_avg_pool2d(torch.from_numpy(x), (4, 5)).numpy()
    for found in (runtime(path)(x), ac.Session(path).run(x)):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_an_exported_model_is_freed_without_the_collector(tmp_path):
    def at_least_100(x):
        assert x.shape[2] >= 100
        return x.flatten(2)

    model = ac.Sequential(layers.Conv2d(4, 2, 1), Function(at_least_100))
    alive = weakref.ref(model), weakref.ref(model[0].weight.data)
    gc.disable()
    try:
        ac.save(model, tmp_path / "m.onnx", input_shapes=DYNAMIC)
        del model
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_an_axis_that_a_linear_layer_fixes_is_not_dynamic(tmp_path):
    with pytest.raises(ac.ShapeError, match=r'Linear "classifier\.0"'):
        ac.save(ac.models.lenet5(), tmp_path / "m.onnx", input_shapes=[("batch", 1, "height", "width")])


def test_a_model_that_needs_multiples_of_32_and_a_least_size_exports(tmp_path):
    def patches(f, x):
        assert x.shape[2] % 32 == 0
        if x.shape[3] < 100:
            raise ValueError("too narrow")
        return f.max_pool2d(x, (1, 100)).reshape(x.shape[0], 4, x.shape[2] // 32, 32, -1).mean(3)

    x = normal(3, 4, 96, 310)
    path = saved(Function(lambda x: patches(ops, x)), tmp_path, input_shapes=DYNAMIC)
    assert_close(runtime(path)(x), patches(F, torch.from_numpy(x)).numpy())


def test_the_file_is_one_that_older_runtimes_read_and_names_its_ends(tmp_path):
    model = ac.Sequential(layers.Conv2d(4, 5, 3, padding=(1, 0)), Function(lambda x: (x, x.mean((2, 3)))))
    file = onnx.load(saved(model, tmp_path, input_shapes=DYNAMIC, output_names=["map", "0.weight"]))
    assert (file.ir_version, [(entry.domain, entry.version) for entry in file.opset_import]) == (8, [("", 17)])
    ends = {
        port.name: [size.dim_param or size.dim_value for size in port.type.tensor_type.shape.dim]
        for port in (*file.graph.input, *file.graph.output)
    }
    assert ends == {"input": list(DYNAMIC[0]), "map": ["batch", 5, "height", 0], "0.weight": ["batch", 5]}


def test_an_output_may_be_an_input_a_parameter_or_another_output(tmp_path):
    class Echo(ac.Layer):
        def __init__(self):
            super().__init__()
            self.weight = ac.Parameter(normal(3))

        def forward(self, left, right):
            difference = left - right
            return left, self.weight, difference, difference

    a, b = normal(5, 2), normal(5, 2, seed=1)
    path = saved(Echo(), tmp_path, input_shapes=[("n", 2), ("n", 2)])
    assert_close(runtime(path)(a, b), (a, normal(3), a - b, a - b))


def test_dropout_outside_training_is_refused_by_name(tmp_path):
    with pytest.raises(ac.UnsupportedError, match='Function "culprit"'):
        ac.save(named(ops.dropout), tmp_path / "m.onnx", input_shapes=DYNAMIC)


def test_a_layer_written_in_numpy_is_refused_by_name(tmp_path):
    class Doubler(ac.Layer):
        def forward_propagation(self, x):
            return 2 * x

    with pytest.raises(ac.UnsupportedError, match='Doubler "0"'):
        ac.save(ac.Sequential(Doubler()), tmp_path / "m.onnx", input_shapes=DYNAMIC)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("m.pt", {}, "safetensors"),
        ("m.onnx", {}, "input_shapes"),
        ("m.onnx", {"input_shapes": (1, 2)}, "a shape for each input"),
        ("m.onnx", {"input_shapes": [(None, 2)]}, "positive integer or a name"),
        ("m.onnx", {"input_shapes": [(1, 2), (1, 2)]}, "takes the inputs"),
        ("m.onnx", {"input_shapes": [(1, 3)]}, "2 input features"),
        ("m.onnx", {"input_shapes": [(1, 2)], "output_names": ["a", "b"]}, "output_names"),
        ("m.onnx", {"input_shapes": [(1, 2)], "output_names": ["input"]}, "both an input and an output"),
        ("m.safetensors", {"input_shapes": [(1, 2)]}, "only weights"),
    ],
)
def test_bad_arguments_are_refused(name, options, cause, tmp_path):
    with pytest.raises(ac.Error, match=cause):
        ac.save(layers.Linear(2, 2), tmp_path / name, **options)


@pytest.mark.parametrize(("name", "options"), [("m.onnx", {"input_shapes": [(1, 2)]}), ("m.safetensors", {})])
def test_a_write_that_fails_leaves_the_old_file(name, options, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / name).write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        ac.save(layers.Linear(2, 2), tmp_path / name, **options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_safetensors_go_to_pytorch_and_back(tmp_path):
    ours, again, theirs = (
        library.Sequential(library.Conv2d(4, 5, 3), library.BatchNorm2d(5)) for library in (layers, layers, torch.nn)
    )
    ac.save(ours, tmp_path / "ours.safetensors")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "ours.safetensors"))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs.safetensors")
    again.load_state_dict(tmp_path / "theirs.safetensors")
    x = normal(*SHAPES[0])
    expected = theirs.eval()(torch.from_numpy(x)).detach().numpy()
    assert_close(ac.Session(ours).run(x), expected)
    assert_close(ac.Session(again).run(x), expected)


def test_equality_is_saved_as_an_element_wise_comparison(tmp_path):
    class Compare(ac.Layer):
        def forward(self, x):
            return ac.ops.where(x == 0, 5.0, x) + (x != 1)

    ac.save(Compare(), tmp_path / "compare.onnx", input_shapes=[("n",)])
    found = onnxruntime.InferenceSession(tmp_path / "compare.onnx").run(None, {"x": np.float32([0, 1, 2])})
    assert found[0].tolist() == [6, 1, 3]


def test_weights_beyond_protobufs_limit_go_into_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_INLINE_BYTES", 2**12)
    model, x = ac.Sequential(layers.Linear(7, 301), layers.Linear(301, 5)), normal(2, 7)
    path = saved(model, tmp_path, input_shapes=[("batch", 7)])
    assert sorted(each.name for each in tmp_path.iterdir()) == ["saved.onnx", "saved.onnx.data"]
    assert path.stat().st_size < 2**11
    assert_close((runtime(path)(x), ac.Session(path).run(x)), (ac.Session(model).run(x),) * 2)
