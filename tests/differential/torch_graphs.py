"""The graphs of random_graphs.py in float64 PyTorch, as the oracle of their gradients.

Each function takes a node's context, and then its inputs. Integer inputs come as lists.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import onnx
from onnx import helper, numpy_helper


def _padded(x, before, after, value=0.0):
    """The last axes. Negative amounts crop."""
    return F.pad(x, [each for pair in zip(before[::-1], after[::-1], strict=True) for each in pair], value=value)


def _halves(pads):
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _conv(node, x, weight, bias=None):
    rank = x.ndim - 2
    x = _padded(x, *_halves(getattr(node, "pads", [0] * 2 * rank)))
    options = (getattr(node, name, usual) for name, usual in [("strides", 1), ("_", 0), ("dilations", 1), ("group", 1)])
    return getattr(F, f"conv{rank}d")(x, weight, bias, *options)


def _conv_transpose(node, x, weight, bias):
    y = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, None, node.strides, 0, 0, node.group, node.dilations)
    before, after = _halves(node.pads)
    y = _padded(y, [-pad for pad in before], [more - pad for more, pad in zip(node.output_padding, after, strict=True)])
    return y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _windows(node, x, padding, overhang):
    """With a last axis for the taps of each."""
    x = _padded(_padded(x, *_halves(node.pads), padding), [0] * len(node.strides), node.strides, overhang)
    for axis, (taps, stride) in enumerate(zip(node.kernel_shape, node.strides, strict=True), 2):
        x = x.unfold(axis, taps, stride).narrow(axis, 0, node.shape[axis])
    return x.flatten(len(node.shape))


def _average_pool(node, x):
    return _windows(node, x, 0, 0).sum(-1) / _windows(node, torch.ones_like(x), node.count_include_pad, 0).sum(-1)


def _standardized(x, axes, epsilon):
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + epsilon).sqrt()


def _instance_norm(node, x, scale, bias):
    shape = (-1, *[1] * (x.ndim - 2))
    return _standardized(x, list(range(2, x.ndim)), node.epsilon) * scale.reshape(shape) + bias.reshape(shape)


def _softmax(function):
    def apply(node, x):
        return function(x, node.axis) if node.opset >= 13 else function(x.flatten(node.axis), -1)

    return apply


def _reduction(function):
    return lambda node, x, axes=None: function(x, dim=axes or node.axes)


def _pad(node, x, pads, value=0.0):
    if getattr(node, "mode", b"constant") == b"constant":
        return _padded(x, *_halves(pads), float(value))
    for axis, (before, after) in enumerate(zip(*_halves(pads), strict=True)):
        at, last = torch.arange(-before, x.shape[axis] + after), x.shape[axis] - 1
        x = x.index_select(axis, at.clamp(0, last) if node.mode == b"edge" else last - (last - at.abs()).abs())
    return x


def _slice(node, x, starts, ends, axes, steps):
    (start,), (end,), (axis,), (step,) = starts, ends, axes, steps
    return x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step]))


def _depth_to_space(node, x):
    return F.pixel_shuffle(x if node.mode == b"CRD" else x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2)


def _resize(node, x, region, scales):
    for axis in range(2, x.ndim):
        at, last = torch.arange(node.shape[axis], dtype=x.dtype), x.shape[axis] - 1
        is_linear = getattr(node, "mode", None) == b"linear"
        at = ((at + 0.5) / scales[axis] - 0.5 if is_linear else (at / scales[axis]).floor()).clamp(0, last)
        shares = (1 - (at[:, None] - torch.arange(last + 1)).abs()).clamp(min=0)
        x = (x.movedim(axis, -1) @ shares.T).movedim(-1, axis)
    return x


def _sample(node, x, grid):
    return F.grid_sample(x, grid, padding_mode=node.padding_mode.decode(), align_corners=bool(node.align_corners))


_PLAIN = {
    **{op: getattr(torch, op.lower()) for op in ("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Sqrt", "MatMul")},
    **{op: getattr(torch, op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Clip", "Tile")},
    **{"Max": torch.maximum, "Min": torch.minimum, "LeakyRelu": F.leaky_relu, "Elu": F.elu, "Softplus": F.softplus},
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Gemm": F.linear,
    "GlobalAveragePool": lambda x: x.flatten(2).mean(2),
    "GlobalMaxPool": lambda x: x.flatten(2).amax(2),
    "SpaceToDepth": lambda x: F.pixel_unshuffle(x, 2).unflatten(1, (-1, 4)).transpose(1, 2),
    **dict.fromkeys(("Reshape", "Flatten"), lambda x, *shape: x),  # every result is given its shape
}
_OPS = {
    **{op: lambda node, *inputs, function=function: function(*inputs) for op, function in _PLAIN.items()},
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda node, x: _windows(node, x, -math.inf, -math.inf).max(-1).values,
    "AveragePool": _average_pool,
    "LpPool": lambda node, x: _windows(node, x, 0, 0).norm(dim=-1),
    "BatchNormalization": lambda node, x, scale, bias, *kept: F.batch_norm(
        x, *(each.detach().clone() for each in kept), scale, bias, node.training
    ),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": lambda node, x, scale: F.layer_norm(x, scale.shape, scale, eps=node.epsilon),
    "LRN": lambda node, x: F.local_response_norm(x, node.size, node.alpha),
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "Concat": lambda node, *pieces: torch.cat(pieces, node.axis),
    "Split": lambda node, x, sizes=None: x.split(sizes or node.split, node.axis),
    "Slice": _slice,
    "Pad": _pad,
    "Transpose": lambda node, x: x.permute(node.perm),
    "DepthToSpace": _depth_to_space,
    "Resize": _resize,
    "Gather": lambda node, x, indices: x.index_select(node.axis, torch.tensor(indices) % x.shape[node.axis]),
    "GridSample": _sample,
}


def shapes_in(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    ports = (*graph.input, *graph.value_info, *graph.output)
    return {port.name: [size.dim_value for size in port.type.tensor_type.shape.dim] for port in ports}


def gradients(model, inputs, weights, wrt, training, noise, dtype=torch.float64):
    """Of the sum of the outputs times the weights. Each node's values are moved by up to `noise` of their scale."""
    graph, shapes, random = model.graph, shapes_in(model), torch.Generator().manual_seed(0)
    arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    arrays |= {port.name: array for port, array in zip(graph.input, inputs, strict=True)}
    values = {
        name: array.tolist() if array.dtype.kind == "i" else torch.tensor(array).to(dtype).requires_grad_(name in wrt)
        for name, array in arrays.items()
    }
    for node in graph.node:
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        opset = model.opset_import[0].version
        context = SimpleNamespace(**attrs, shape=shapes[node.output[0]], opset=opset, training=training)
        results = _OPS[node.op_type](context, *(values[name] for name in node.input))
        for name, y in zip(node.output, results if isinstance(results, tuple) else [results], strict=True):
            jitter = 2 * torch.rand(shapes[name], generator=random) - 1
            values[name] = y.reshape(shapes[name]) + noise * y.detach().square().mean().sqrt() * jitter
    loss = sum((values[port.name] * torch.tensor(each)).sum() for port, each in zip(graph.output, weights, strict=True))
    found = torch.autograd.grad(loss, [values[name] for name in wrt], materialize_grads=True)
    return {name: grad.numpy() for name, grad in zip(wrt, found, strict=True)}
