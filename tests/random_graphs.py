"""Seeded random ONNX graphs, with branches, shared weights, several outputs and odd shapes.

Every node is continuous in its inputs, so that two runtimes which round differently still agree. The cases of
test_misleading_oracles.py are left out.
"""

import math

import numpy as np

import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT
OPSETS = (11, 13, 17, 18, 21)
CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33)
ACTIVATIONS = ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "HardSigmoid", "Softplus", "Abs", "Neg")
REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp")
MOST_ELEMENTS = 40_000


class _Unfit(Exception):  # noqa: N818
    """The step does not suit the tensor that it was given."""


class _Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(OPSETS)
        self.nodes, self.stored, self.shapes, self.tensors = [], {}, {}, []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def constant(self, values, dtype=np.int64):
        name = f"c{len(self.stored)}"
        self.stored[name] = numpy_helper.from_array(np.asarray(values, dtype), name)
        self.shapes[name] = np.shape(values)
        return name

    def number(self, value):
        return self.constant(value, np.float32)

    def weight(self, *shape, fan_in=1):
        """Every other time, one that is there already."""
        twins = [name for name, each in self.stored.items() if name[0] == "w" and tuple(each.dims) == shape]
        if twins and self.between(0, 1):
            return self.pick(twins)
        name, values = f"w{len(self.stored)}", self.rng.standard_normal(shape) / math.sqrt(fan_in)
        self.stored[name], self.shapes[name] = numpy_helper.from_array(np.asarray(values, np.float32), name), shape
        return name

    def add(self, op, *inputs, count=1, **attrs):
        outputs = [f"t{len(self.nodes)}_{index}" for index in range(count)]
        node = helper.make_node(op, inputs, outputs, **attrs)
        types = {
            name: helper.make_tensor_type_proto(getattr(self.stored.get(name), "data_type", FLOAT), self.shapes[name])
            for name in inputs
            if name
        }
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, self.opset), node, types, self.stored)
        for name in outputs:
            self.shapes[name] = tuple(size.dim_value for size in found[name].tensor_type.shape.dim)
            if min(self.shapes[name], default=0) < 1 or math.prod(self.shapes[name]) > MOST_ELEMENTS:
                raise _Unfit
        self.nodes.append(node)
        return outputs[0] if count == 1 else outputs

    def with_axes(self, op, x, axes, since, **attrs):
        if self.opset < since:
            return self.add(op, x, axes=axes, **attrs)
        return self.add(op, x, self.constant(axes), **attrs)

    def spatial(self, shape):
        if not 3 <= len(shape) <= 5:
            raise _Unfit
        return len(shape) - 2

    def window(self, shape, dilates=True):
        rank = self.spatial(shape)
        is_usual = self.between(0, 1)
        kernel = [self.pick((1, 3, 3, 5))] * rank if is_usual else self.between(1, 4, rank)
        attrs = {
            "kernel_shape": kernel,
            "strides": [self.pick((1, 1, 2))] * rank if is_usual else self.between(1, 3, rank),
            "pads": [taps // 2 if is_usual else self.between(0, taps - 1) for taps in kernel * 2],
        }
        gaps = self.between(1, 2, rank) if dilates and not self.between(0, 3) else [1] * rank
        for size, taps, gap, before, after in zip(shape[2:], kernel, gaps, attrs["pads"], attrs["pads"][rank:]):  # noqa: B905
            if size + before + after <= (taps - 1) * gap:
                raise _Unfit
        return attrs | ({"dilations": gaps} if dilates else {})

    # The steps. Each takes a tensor and its shape, and returns one tensor or several.

    def conv(self, x, shape):
        attrs = self.window(shape)
        group = self.pick([1, 1, shape[1], self.pick([each for each in (1, 2, 3, 4) if shape[1] % each == 0])])
        outputs = group * (self.pick((*CHANNELS, shape[1], shape[1])) if group == 1 else self.pick((1, 1, 2, 3)))
        patch = (shape[1] // group, *attrs["kernel_shape"])
        bias = [self.weight(outputs)] if self.between(0, 1) else []
        return self.add("Conv", x, self.weight(outputs, *patch, fan_in=math.prod(patch)), *bias, group=group, **attrs)

    def block(self, x, shape):
        return self.perhaps(self.conv(x, shape), self.batch_norm, self.binary, self.activation)

    def layer(self, x, outputs, taps=1, stride=1, group=1):
        """A convolution of the usual kind."""
        rank = self.spatial(shape := self.shapes[x])
        patch = (shape[1] // group, *[taps] * rank)
        weights = [self.weight(outputs, *patch, fan_in=math.prod(patch)), self.weight(outputs)][: self.between(1, 2)]
        return self.add("Conv", x, *weights, group=group, strides=[stride] * rank, pads=[taps // 2] * 2 * rank)

    def perhaps(self, x, *steps):
        for step in steps:
            x = step(x, self.shapes[x]) if self.between(0, 2) else x
        return x

    def bottleneck(self, x, shape):
        """What may run as one chain: a convolution, a depthwise one or a pooling, and a 1x1."""
        self.spatial(shape)
        y = self.perhaps(self.layer(x, width := self.pick(CHANNELS), self.pick((1, 1, 3))), self.activation)
        if self.between(0, 2):
            y = self.layer(y, width, self.pick((3, 3, 5, 7)), self.pick((1, 1, 2)), width)
            y = self.perhaps(y, self.batch_norm, self.activation)
        else:
            y = self.pool(y, self.shapes[y])
        return self.perhaps(self.layer(y, shape[1]), self.binary) if self.between(0, 2) else y

    def dense_block(self, x, shape):
        """Each 1x1 may compute the work before it, and each concatenation extends the last."""
        self.spatial(shape)
        pieces, y = [x], x
        for _ in range(self.between(1, 3)):
            y = self.perhaps(y, self.pick((self.batch_norm, self.squeeze_excite)), self.activation)
            pieces.append(self.layer(y, self.pick(CHANNELS[:6])))
            y = self.add("Concat", *pieces, axis=1)
        return y

    def exported_layer(self, x, shape):
        """As converters from TensorFlow write it: padding apart, and the bias between two transposes."""
        rank = self.spatial(shape)
        y = self.add("Pad", x, self.constant([0, 0, *self.between(0, 1, rank), 0, 0, *self.between(0, 2, rank)]))
        y = self.layer(y, width := self.pick(CHANNELS), self.pick((1, 3, 7)), self.pick((1, 2)))
        y = self.add("Add", self.add("Transpose", y, perm=[0, *range(2, rank + 2), 1]), self.weight(width))
        y = self.perhaps(y, self.spelled_normalization, self.activation)
        return self.add("Transpose", y, perm=[0, rank + 1, *range(1, rank + 1)])

    def spelled_normalization(self, x, shape):
        def mean(y):
            return self.with_axes("ReduceMean", y, [axis], 18)

        axis = self.pick((-1, -1, min(1, len(shape) - 1)))
        centred = self.add("Sub", x, mean(x))
        variance = self.add("Add", mean(self.add("Pow", centred, self.number(2))), self.number(0.1))
        return self.add("Div", centred, self.add("Sqrt", variance))

    def conv_transpose(self, x, shape):
        attrs = self.window(shape)
        group, outputs = self.pick((1, shape[1])), self.between(1, 3)
        weight = self.weight(shape[1], outputs, *attrs["kernel_shape"], fan_in=2 * shape[1] // group)
        extra = [self.between(0, stride - 1) for stride in attrs["strides"]]
        return self.add(
            "ConvTranspose", x, weight, self.weight(outputs * group), group=group, output_padding=extra, **attrs
        )

    def pool(self, x, shape):
        op, attrs = self.pick(("MaxPool", "AveragePool", "LpPool")), self.window(shape, dilates=False)
        if op != "LpPool" and not any(attrs["pads"]) and max(attrs["strides"]) <= min(attrs["kernel_shape"]):
            attrs["ceil_mode"] = self.between(0, 1)
        return self.add(op, x, **attrs, **({"count_include_pad": self.between(0, 1)} if op == "AveragePool" else {}))

    def squeeze_excite(self, x, shape):
        self.spatial(shape)
        pooled = self.add(self.pick(("GlobalAveragePool", "GlobalMaxPool")), x)
        weight = self.weight(shape[1], shape[1], *[1] * (len(shape) - 2), fan_in=shape[1])
        return self.add("Mul", x, self.add("Sigmoid", self.add("Conv", pooled, weight)))

    def batch_norm(self, x, shape):
        self.spatial(shape)
        variance = self.constant(self.rng.uniform(0.5, 2, shape[1]), np.float32)
        return self.add("BatchNormalization", x, *(self.weight(shape[1]) for _ in range(3)), variance)

    def normalization(self, x, shape):
        axis, kind = self.between(-len(shape), len(shape) - 1), self.between(0, 3)
        if kind == 0 and self.spatial(shape):
            return self.add("InstanceNormalization", x, self.weight(shape[1]), self.weight(shape[1]), epsilon=0.1)
        if kind == 1 and self.opset >= 17:
            return self.add("LayerNormalization", x, self.weight(*shape[axis:]), axis=axis, epsilon=0.1)
        if kind == 2 and len(shape) == 4:
            return self.add("LRN", x, size=self.pick((1, 3, 5)), alpha=0.5)
        return self.add(self.pick(("Softmax", "LogSoftmax")), x, axis=axis)

    def activation(self, x, shape):
        kind = self.between(0, 9)
        if kind == 0:
            return self.add("Mul", x, self.add("Sigmoid", x))
        if kind == 1:
            return self.add("Clip", x, self.number(-0.5), self.number(1.5))
        if kind == 2:
            return self.add("PRelu", x, self.weight(*shape[1:2], *[1] * (len(shape) - 2)))
        if kind == 3:  # hard swish
            gate = self.add("Clip", self.add("Add", x, self.number(3)), self.number(0), self.number(6))
            return self.add("Div", self.add("Mul", x, gate), self.number(6))
        if kind == 4:  # GELU
            gate = self.add("Add", self.add("Erf", self.add("Div", x, self.number(2**0.5))), self.number(1))
            return self.add("Mul", self.add("Mul", x, gate), self.number(0.5))
        return self.add(self.pick(ACTIVATIONS), x)

    def binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1]))  # noqa: B905

        others = [name for name in self.tensors if fits(self.shapes[name])]
        sizes = [size if self.between(0, 1) else 1 for size in shape][self.between(0, len(shape)) :]
        other = self.pick(others) if others and self.between(0, 2) else self.weight(*sizes)
        op = self.pick(("Add", "Add", "Add", "Sub", "Mul", "Max", "Min"))
        other = self.add("Tanh", other) if op == "Mul" and other in self.tensors and self.shapes[other] else other
        return self.add(op, *self.pick(((x, other), (other, x))))

    def concat(self, x, shape):
        axis = self.pick((1, 1, self.between(0, 4))) % len(shape)
        rest = {name: (*each[:axis], len(each), *each[axis + 1 :]) for name, each in self.shapes.items()}
        others = [name for name in self.tensors if rest[name] == rest[x]]
        pieces = [x, *(self.pick(others) for _ in range(self.between(1, 3)))]
        return self.add("Concat", *self.rng.permutation(pieces).tolist(), axis=axis)

    def split(self, x, shape):
        axis = self.between(0, len(shape) - 1)
        first = self.between(1, shape[axis])
        sizes = [first, shape[axis] - first]
        if self.opset < 13:
            return self.add("Split", x, count=2, axis=axis, split=sizes)
        return self.add("Split", x, self.constant(sizes), count=2, axis=axis)

    def slice(self, x, shape):
        axis, step = self.between(0, len(shape) - 1), self.pick((1, 1, 2, -1, -2))
        ends = sorted(self.between(-1, shape[axis], 2), reverse=step < 0)
        return self.add("Slice", x, *(self.constant([each]) for each in (*ends, axis, step)))

    def pad(self, x, shape):
        mode = self.pick(("constant", "constant", "reflect", "edge"))
        most = [min(2, size - 1) if axis > 1 or mode == "constant" else 0 for axis, size in enumerate(shape)]
        fill = [self.number(self.pick((0, 0, -0.5)))] if mode == "constant" else []
        return self.add("Pad", x, self.constant([self.between(0, each) for each in most * 2]), *fill, mode=mode)

    def transpose(self, x, shape):
        return self.add("Transpose", x, perm=self.rng.permutation(len(shape)).tolist())

    def reshape(self, x, shape):
        sizes, axis = list(shape), self.between(0, len(shape) - 1)
        if len(shape) > 3 and self.between(0, 1):
            sizes[axis : axis + 2] = [-1]
        else:
            part = self.pick([each for each in (1, 2, 3, 4) if shape[axis] % each == 0])
            sizes[axis : axis + 1] = [part, shape[axis] // part]
        return self.add("Reshape", x, self.constant(sizes))

    def shuffle(self, x, shape):
        if len(shape) != 4:
            raise _Unfit
        if shape[1] % 4 == 0:
            return self.add("DepthToSpace", x, blocksize=2, mode=self.pick(("DCR", "CRD")))
        if shape[2] % 2 == shape[3] % 2 == 0:
            return self.add("SpaceToDepth", x, blocksize=2)
        return self.add("Tile", x, self.constant(self.between(1, 2, 4)))

    def resize(self, x, shape):
        scales = [1, 1, *(self.pick((0.5, 1.5, 2, 2, 3)) for _ in range(self.spatial(shape)))]
        attrs = self.pick(
            ({"mode": "linear"}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
        )
        return self.add("Resize", x, self.constant([], np.float32), self.constant(scales, np.float32), **attrs)

    def gather(self, x, shape):
        axis = self.between(0, len(shape) - 1)
        indices = self.between(-shape[axis], shape[axis] - 1, self.between(1, 12))
        return self.add("Gather", x, self.constant(indices), axis=axis)

    def reduce(self, x, shape):
        axes = sorted(set(self.between(0, len(shape) - 1, 2)))
        return self.with_axes(
            self.pick(REDUCTIONS), x, axes, 18, keepdims=int(len(shape) < 4 or self.between(0, 2) > 0)
        )

    def product(self, x, shape):
        columns = self.pick(CHANNELS)
        if self.between(0, 1):
            return self.add("MatMul", x, self.weight(shape[-1], columns, fan_in=shape[-1]))
        rows = self.add("Flatten", x, axis=self.between(1, len(shape)))
        depth = self.shapes[rows][1]
        return self.add("Gemm", rows, self.weight(columns, depth, fan_in=depth), self.weight(columns), transB=1)

    def attention(self, x, shape):
        if len(shape) < 3:
            raise _Unfit
        tokens = self.add("Reshape", x, self.constant([*shape[:2], -1, shape[-1]]))
        swapped = self.add(
            "Transpose",
            self.add("MatMul", tokens, self.weight(*shape[-1:] * 2, fan_in=shape[-1] ** 2)),
            perm=[0, 1, 3, 2],
        )
        scores = self.add("MatMul", self.add("Tanh", tokens), swapped)
        scores = self.add(self.pick(("Mul", "Div")), scores, self.number(1.25)) if self.between(0, 1) else scores
        bias = [self.pick((1, size)) for size in self.shapes[scores]][self.between(0, 3) :]
        scores = self.add("Add", scores, self.weight(*bias)) if self.between(0, 1) else scores
        return self.add("MatMul", self.add("Softmax", scores, axis=3), tokens)

    def sample(self, x, shape):
        if len(shape) != 4 or self.opset < 16:
            raise _Unfit
        grid = self.weight(shape[0], *self.between(1, 7, 2), 2)
        padding = self.pick(("zeros", "border", "reflection"))
        return self.add("GridSample", x, grid, padding_mode=padding, align_corners=int(min(shape[2:]) > 1))


_STEPS = (
    *[_Builder.block] * 7,
    *[_Builder.conv, _Builder.activation, _Builder.binary, _Builder.concat, _Builder.pool] * 2,
    *(_Builder.conv_transpose, _Builder.squeeze_excite, _Builder.batch_norm, _Builder.normalization, _Builder.split),
    *(_Builder.slice, _Builder.pad, _Builder.transpose, _Builder.reshape, _Builder.shuffle, _Builder.gather),
    *(_Builder.reduce, _Builder.product, _Builder.sample, _Builder.resize),
    *(_Builder.bottleneck, _Builder.bottleneck, _Builder.dense_block, _Builder.exported_layer),
    _Builder.spelled_normalization,
)
_CHAINS = (_Builder.bottleneck,) * 15


def random_graph(seed, steps=12):
    """A model, and an array for each of its inputs."""
    builder = _Builder(seed)
    sizes = builder.pick([(1, 30, 1), (1, 14, 2), (1, 14, 2), (6, 24, 2), (6, 24, 2), (1, 6, 3)])
    shape = (builder.between(1, 3), builder.pick(CHANNELS[:9]), *builder.between(*sizes))
    options = _STEPS
    if seed % 5 == 4:  # a chain needs many rows for each thread
        shape, options = (*shape[:2], builder.between(30, 70), builder.between(1, 6)), _STEPS + _CHAINS
    options += (_Builder.attention,) * 8 * (seed % 7 == 6)
    inputs = [f"x{index}" for index in range(builder.between(1, 2))]
    builder.shapes |= dict.fromkeys(inputs, shape)
    builder.tensors += inputs
    while len(builder.tensors) < len(inputs) + steps:
        x, before = builder.pick(builder.tensors[-builder.pick((1, 1, 3, 99)) :]), len(builder.nodes)
        try:
            found = builder.pick(options)(builder, x, builder.shapes[x])
        except _Unfit:
            del builder.nodes[before:]
        else:
            builder.tensors += [found] if isinstance(found, str) else found
    read = {name for node in builder.nodes for name in node.input}
    computed = builder.tensors[len(inputs) :]
    outputs = [name for name in computed if name not in read or not builder.between(0, 9)]
    ports = [
        [helper.make_tensor_value_info(name, FLOAT, builder.shapes[name]) for name in each]
        for each in (inputs, outputs)
    ]
    graph = helper.make_graph(
        builder.nodes, "random", *ports, [each for each in builder.stored.values() if each.name in read]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", builder.opset)], ir_version=10)
    return model, [builder.rng.standard_normal(shape).astype(np.float32) for _ in inputs]


def assert_agree(found, expected, message="", tolerance=1e-4):
    pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
    for ours, theirs in pairs:
        bound = tolerance * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, strict=True, err_msg=message)
