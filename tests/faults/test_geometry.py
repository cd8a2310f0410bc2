"""Sizes and paddings that other engines have got wrong. The expected values follow from ONNX's formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anyconv as ac
from onnx_oracle import build, node
from torch_oracle import assert_close, normal

SAME = {"auto_pad": "SAME_UPPER"}


def one_node(op, x, *operands, opset=17, **attrs):
    stored = {f"c{index}": operand for index, operand in enumerate(operands)}
    return build([node(op, " ".join(["x", *stored]), **attrs)], {"x": x.shape}, stored=stored, opset=opset)


def test_same_padding_comes_from_the_dilated_kernel(place):
    x, w = normal(1, 3, 5, 5), normal(4, 3, 3, 3)
    found = place.session(one_node("Conv", x, w, dilations=[2, 2], **SAME)).run(x)
    assert_close(found, F.conv2d(torch.tensor(x), torch.tensor(w), padding=2, dilation=2))


def test_same_padding_is_never_negative(place):
    x = np.arange(81, dtype=np.float32).reshape(1, 1, 9, 9)
    found = place.session(one_node("Conv", x, np.ones((1, 1, 1, 1), np.float32), strides=[3, 3], **SAME)).run(x)
    np.testing.assert_array_equal(found, x[..., 0:9:3, 0:9:3])


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_all_four_pads_are_independent_forward_and_backward(place, op):
    x, w, pads = normal(2, 3, 5, 6), normal(4, 3, 3, 3), (0, 0, 1, 1)
    image, weight = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, w))

    def padded(tensor, fill=0.0):
        return F.pad(tensor, (0, 1, 0, 1), value=fill)

    expected = {
        "Conv": lambda: F.conv2d(padded(image), weight),
        "MaxPool": lambda: F.max_pool2d(padded(image, -np.inf), 3, 1),
        "AveragePool": lambda: F.avg_pool2d(padded(image), 3, 1) / F.avg_pool2d(padded(torch.ones_like(image)), 3, 1),
    }[op]()
    seed = normal(*expected.shape)
    expected.backward(torch.tensor(seed))
    grads = {"x": image.grad, "c0": weight.grad} if op == "Conv" else {"x": image.grad}

    session = place.session(one_node(op, x, *[w] * (op == "Conv"), kernel_shape=[3, 3], pads=pads))
    assert_close(session.run(x), expected)
    found = session.gradients(x, seed, loss=lambda y, seed: (y * seed).sum(), wrt=list(grads))[1]
    for name, grad in grads.items():
        assert_close(found[name], grad, what=name)


@pytest.mark.parametrize("layer", [ac.layers.Conv2d(1, 1, 3), ac.layers.MaxPool2d(3, 2), ac.layers.AvgPool2d(3, 2)])
def test_an_output_size_below_1_is_a_shape_error(place, layer):
    with pytest.raises(ac.ShapeError, match="too small"):
        place.session(layer).run(normal(1, 1, 2, 2))


def test_with_ceil_mode_a_window_may_be_larger_than_the_image(place):
    x = np.float32([[[[1, 4], [3, 2]]]])
    assert place.session(ac.layers.MaxPool2d(3, 2, ceil_mode=True)).run(x).tolist() == [[[[4]]]]


def test_a_same_transposed_convolution_multiplies_the_size_by_its_stride(place):
    x, w = normal(1, 2, 3, 3), normal(2, 3, 3, 3)
    whole = F.conv_transpose2d(torch.tensor(x), torch.tensor(w), stride=2)  # 7 by 7; SAME_UPPER cuts at the end
    assert_close(place.session(one_node("ConvTranspose", x, w, strides=[2, 2], **SAME)).run(x), whole[..., :6, :6])


@pytest.mark.parametrize("opset", [10, 12, 21, 22])
def test_no_window_starts_in_the_end_padding_whatever_shape_the_file_stores(place, opset):
    x = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)
    pool = node("MaxPool", "x", "pooled", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    model = build([pool, node("Neg", "pooled")], {"x": x.shape}, opset=opset)
    model.graph.value_info.extend(build([], {"pooled": (1, 1, 4, 4)}).graph.input)
    np.testing.assert_array_equal(place.session(model).run(x), -x[..., ::2, ::2])


def test_a_resized_width_is_the_floor_of_the_float32_product(place):
    x = np.arange(10, dtype=np.float32).reshape(1, 1, 1, 10)
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    model = one_node("Resize", x, np.float32([]), np.float32([1, 1, 1, 0.7]), **attrs)
    assert place.session(model).run(x).ravel().tolist() == [i * 10 // 7 for i in range(7)]


@pytest.mark.parametrize(("rounding", "nudge"), [("round_prefer_floor", 1), ("round_prefer_ceil", 0)])
def test_nearest_ties_go_as_in_exact_arithmetic(place, rounding, nudge):
    for size, count in ((20, 6), (26, 13), (14, 49), (42, 9), (10, 55)):
        x, none = np.arange(size, dtype=np.float32), np.float32([])
        found = place.session(one_node("Resize", x, none, none, [count], nearest_mode=rounding)).run(x)
        assert found.tolist() == [((2 * i + 1) * size - nudge) // (2 * count) for i in range(count)]
