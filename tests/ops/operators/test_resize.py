import math

import numpy as np
import pytest

import anyconv as ac
from anyconv.ops.operators import resize as resize_module
from onnx_oracle import assert_close, build, node, normal, one_by_one, runtime, saved


def resize(shape, scales=None, sizes=None, dtype=1, **attrs):
    stored = {"s": np.array(scales, np.float32) if sizes is None else np.array(sizes)}
    call = node("Resize", "x - s" if sizes is None else "x - - s", **attrs)
    return build([call], {"x": shape}, stored=stored, opset=19, dtype=dtype)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_every_mode_matches_onnx_runtime_and_is_saved_again(mode, coordinates, tmp_path):
    x = normal(2, 3, 10, 7)
    model = resize(x.shape, [1, 1, 0.7, 2.3], mode=mode, coordinate_transformation_mode=coordinates)
    expected = runtime(model)(x)
    assert expected.shape == (2, 3, 7, 16)
    assert_close(ac.Session(model).run(x), expected)
    ac.save(ac.load(model), tmp_path / "saved.onnx")  # unchecked: ONNX's shape inference makes 6 of 10 * 0.7
    assert_close(runtime(tmp_path / "saved.onnx")(x), expected)


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2), ("linear", 2.5), ("cubic", 0.3)])
def test_a_long_axis_is_resized_in_blocks(mode, scale, monkeypatch):
    monkeypatch.setattr(resize_module, "_BLOCK", 16)
    x = normal(2, 2, 3, 70)
    model = resize(x.shape, [1, 1, 2, scale], mode=mode)
    assert_close(ac.Session(model).run(x), runtime(model)(x))
    ac.check_gradients(ac.load(model), x)


def test_positions_beyond_float32s_integers_are_exact():
    x = np.resize(np.float32([0, 1, 2]), (1, 1, 2**24 + 2**21))
    found = ac.Session(resize(x.shape, sizes=[1, 1, 9], coordinate_transformation_mode="align_corners")).run(x)
    assert found.ravel().tolist() == [math.ceil(i * (x.size - 1) / 8 - 0.5) % 3 for i in range(9)]


def test_an_nhwc_image_is_resized_in_one_step():
    x = normal(2, 4, 5, 16)
    model = resize(x.shape, [1, 2, 2, 1], mode="linear")
    assert_close(ac.Session(model).run(x), runtime(model)(x))
    assert [row.op for row in ac.Session(model).explain(x)] == ["resample"]


def test_integers_keep_all_their_bits():
    x = np.array([2**60 + 1, -3])
    assert ac.Session(resize([2], [2], dtype=7)).run(x).tolist() == x.repeat(2).tolist()


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_older_spellings_match_onnx_runtime_and_are_saved_as_resize(op, opset, mode, tmp_path):
    x, scales = normal(1, 2, 8, 5), np.array([1, 1, 0.6 if op == "Resize" else 2, 1.5], np.float32)
    call = node(op, "x", scales=scales, mode=mode) if opset == 7 else node(op, "x s", mode=mode)
    model = build([call], {"x": x.shape}, stored={"s": scales}, opset=opset)
    expected = runtime(model)(x)
    assert_close(ac.Session(model).run(x), expected)
    assert_close(runtime(saved(ac.load(model), tmp_path, input_shapes=[x.shape]))(x), expected)


def test_sizes_that_fix_a_batch_of_one_take_any_batch():
    x, model = normal(3, 2, 4, 4), resize([1, 2, 4, 4], sizes=[1, 2, 7, 8], mode="linear")
    assert_close(ac.Session(model).run(x), one_by_one(runtime(model), x))


@pytest.mark.parametrize("scale", [0, -1, np.nan, 1e30])
def test_an_impossible_scale_is_refused(scale):
    with pytest.raises(ac.ShapeError, match="needs scales above 0"):
        ac.Session(resize([4], [scale])).run(normal(4))
