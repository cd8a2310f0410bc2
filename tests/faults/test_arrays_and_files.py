"""Arrays and ONNX files as users really have them."""

import numpy as np
import pytest
import torch

import anyconv as ac
import onnx
from onnx_oracle import assert_close, build, node, normal, one_by_one, runtime, saved, shaped

X = np.random.default_rng(0).integers(0, 200, (1, 3, 4, 5)).astype(np.float32).repeat(2, 0)


def convnet():
    return ac.Sequential(ac.layers.Conv2d(3, 8, 3), ac.layers.ReLU())


def dense(size="n"):
    return build([node("MatMul", "x w")], {"x": (size, 40)}, stored={"w": normal(40, 30)})


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


DISGUISES = {
    "transposed": np.asfortranarray,
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "uint8": lambda x: x.astype(np.uint8),
    "uint16": lambda x: x.astype(np.uint16),
    "a list of floats": lambda x: x.tolist(),
    "a list of integers": lambda x: x.astype(int).tolist(),
}


def test_any_array_gives_the_result_of_a_clean_copy(place):
    session = place.session(convnet())
    for name, disguise in DISGUISES.items():
        np.testing.assert_array_equal(session.run(disguise(X)), session.run(X), name)


def test_an_nhwc_batch_and_an_image_with_no_batch_axis_are_told_what_they_look_like(place):
    session = place.session(convnet())
    with pytest.raises(ac.ShapeError, match=r'Conv2d "0" expects 3 input channels, got shape \(2, 4, 5, 3\).*NHWC'):
        session.run(X.transpose(0, 2, 3, 1))
    with pytest.raises(ac.ShapeError, match=r'Conv2d "0".*no batch axis'):
        session.run(X[0])


def test_softmax_before_opset_13_flattens_from_its_axis(place):
    x = normal(2, 3, 4, 5)
    found = place.session(build([node("Softmax", "x", axis=2)], {"x": x.shape}, opset=11)).run(x)
    assert_close(found, np.exp(x) / np.exp(x).sum((2, 3), keepdims=True))


@pytest.mark.parametrize("size", [-1, 0, "n", None])
def test_weights_may_lie_in_another_file_and_a_dimension_that_is_not_positive_is_dynamic(place, size, tmp_path):
    onnx.save(dense(size), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert (tmp_path / "m.data").stat().st_size == 40 * 30 * 4
    session = place.session(tmp_path / "m.onnx")
    assert not isinstance(session.input_shapes[0][0], int)
    assert_close(session.run(normal(7, 40)), normal(7, 40) @ normal(40, 30))


@pytest.mark.optimized_builds
def test_a_file_that_is_fixed_to_one_image_runs_and_trains_on_64(place, models_dir):
    path, x = models_dir / "mnist.onnx", normal(64, 1, 28, 28)
    session = place.session(path)
    assert_close(session.run(x), one_by_one(runtime(path), x), 1e-4)
    optimizer = ac.optim.SGD(1e-3)
    history = session.fit(x, np.arange(64) % 10, loss=ac.losses.CrossEntropy(), optimizer=optimizer, epochs=2)
    assert history["loss"][-1] < history["loss"][0]


def test_a_float16_file_that_was_trained_is_saved_with_its_small_updates(place, tmp_path):
    stored, x = {"w": np.ones((2, 1), np.float16)}, np.ones((1, 2))
    file = build([node("MatMul", "x w")], {"x": ("n", 2)}, stored=stored, dtype=onnx.TensorProto.FLOAT16)
    model = ac.load(shaped(file, y=("n", 1)))
    place.session(model).train_step(x, None, loss=lambda y, _: y.sum(), optimizer=ac.optim.SGD(2**-20))
    (weight,) = onnx.load(saved(model, tmp_path)).graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), np.float32([[1 - 2**-20]] * 2), strict=True)


@pytest.mark.filterwarnings("ignore:.*on the CPU")
def test_an_image_too_large_for_memory_is_refused_with_the_bytes_needed_and_the_session_lives_on(place):
    session = place.session(convnet())
    with pytest.raises(ac.DeviceError, match=r"needs [\d,]{15,} bytes"):
        session.run(np.broadcast_to(np.float32(0), (1, 3, 300_000, 300_000)))
    assert session.run(X).shape == (2, 8, 2, 3)


def test_initializers_that_are_listed_as_inputs_are_not_asked_for(place):
    model = dense()
    model.graph.input.insert(0, onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (40, 30)))
    session = place.session(model)
    assert session.input_names == ("x",)
    assert_close(session.run(normal(7, 40)), normal(7, 40) @ normal(40, 30))


def test_a_file_that_is_no_onnx_model_is_told_what_it_is(tmp_path):
    path = tmp_path / "m.onnx"
    torch.save({"w": torch.zeros(3)}, path)
    ac.save(ac.layers.Linear(2, 2), tmp_path / "w.safetensors")
    for contents, cause in {
        dense().SerializeToString()[:2000]: "cut off",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n": "Git LFS",
        path.read_bytes(): r"PyTorch \.pth",
        (tmp_path / "w.safetensors").read_bytes(): "safetensors",
        b"": "empty",
    }.items():
        path.write_bytes(contents)
        with pytest.raises(ac.ModelError, match=cause):
            ac.Session(path)
