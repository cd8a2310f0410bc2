"""What the exporters of PyTorch, TensorFlow and Paddle make of the same layers."""

import numpy as np
import pytest

import anyconv as ac
from onnx_oracle import assert_close, build, node, normal, runtime

X = normal(2, 8, 6, 7)
NUMBERS = {"zero": 0, "one": 1, "three": 3, "six": 6, "sixth": 1 / 6, "twenty": 20, "epsilon": 1e-3, "least": -np.inf}
STORED = {
    **{name: np.float32(value) for name, value in NUMBERS.items()},
    "w": normal(8, 8, 3, 3) / 4,
    "v": normal(8, 8, 1, 1),
    "gamma": normal(8, seed=1),
    "beta": normal(8, seed=2),
    "pixel": [1, 2],
    "same": [0, 0, 0, 1, 0, 0, 1, 1],
}


def between_convolutions(*nodes, **stored):
    """The nodes take `h` and give `g`."""
    nodes = [node("Conv", "x w", "h", pads=[1] * 4), *nodes, node("Conv", "g v")]
    return build(nodes, {"x": ("n", 8, 6, 7)}, stored={**STORED, **stored}, opset=17)


def steps(model, x=X):
    """Of a model that is first compared with ONNX Runtime, without the copies at its ends."""
    session = ac.Session(model)
    assert_close(session.run(x), runtime(model)(x))
    rows = [(row.op, *row.fused) for row in session.explain(x)]
    return rows[rows[0] == ("reorder",) : len(rows) - (rows[-1] == ("reorder",))]


def assert_gradient_matches_differences(model, x=X):
    """Along one random direction, for the input and all parameters at once."""
    loaded, weights = ac.load(model), normal(*runtime(model)(x).shape, seed=3)
    start = {"x": x, **loaded.state_dict()}
    _, gradients = ac.Session(loaded).gradients(x, weights, loss=lambda y, w: (y * w).sum(), wrt=list(start))
    direction = {name: normal(*array.shape, seed=4) for name, array in start.items()}

    def loss(step):
        moved = {name: array + np.float32(step) * direction[name] for name, array in start.items()}
        changed = type(model).FromString(model.SerializeToString())
        for tensor in changed.graph.initializer:
            tensor.raw_data = moved[tensor.name].tobytes() if tensor.name in moved else tensor.raw_data
        return (runtime(changed)(moved["x"]).astype(np.float64) * weights).sum()

    slope = sum((gradients[name].astype(np.float64) * direction[name]).sum() for name in start)
    assert slope == pytest.approx((loss(1e-3) - loss(-1e-3)) / 2e-3, rel=5e-3)


RELU6 = [node("Add", "h three", "a"), node("Clip", "a zero six", "b")]
TANH = [node("Tanh", "s", "t"), node("Mul", "h t", "g")]
ACTIVATIONS = {
    "hardswish-torch": [node("HardSigmoid", "h", "a", alpha=1 / 6), node("Mul", "h a", "g")],
    "hardswish-paddle": [*RELU6, node("Mul", "h b", "c"), node("Div", "c six", "g")],
    "hardswish-keras": [*RELU6, node("Mul", "b sixth", "c"), node("Mul", "c h", "g")],
    "hardswish-slim": [*RELU6, node("Mul", "h b", "c"), node("Mul", "c sixth", "g")],
    "mish-torch": [node("Softplus", "h", "s"), *TANH],
    "mish-dynamo": [node("Softplus", "h", "a"), node("Greater", "h twenty", "b"), node("Where", "b h a", "s"), *TANH],
    "mish-paddle": [node("Exp", "h", "a"), node("Add", "a one", "b"), node("Log", "b", "s"), *TANH],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_recognised_and_fused(name):
    assert steps(between_convolutions(*ACTIVATIONS[name])) == [("conv", name.split("-")[0]), ("conv",)]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("HardSigmoid", "h", "a"), node("Mul", "h a", "g")],
        [*RELU6, node("Mul", "h b", "c"), node("Div", "c three", "g")],
        [*RELU6, node("Mul", "h b", "c"), node("Div", "six c", "d"), node("Tanh", "d", "g")],
        [node("Exp", "h", "a"), node("Add", "a three", "b"), node("Log", "b", "s"), *TANH],
    ],
)
def test_a_near_miss_keeps_its_own_values(nodes):
    assert not {"hardswish", "mish"} & {part for step in steps(between_convolutions(*nodes)) for part in step}


def torch_group_norm(groups):
    nodes = [
        node("Reshape", "h grouped", "a"),
        node("InstanceNormalization", "a ones zeros", "b"),
        node("Shape", "h", "shape"),
        node("Reshape", "b shape", "c"),
        *(node("Unsqueeze", f"{name} pixel", f"{name}s") for name in ("gamma", "beta")),
        node("Mul", "c gammas", "d"),
        node("Add", "d betas", "e"),
        node("Tanh", "e", "g"),
    ]
    ones = np.ones(groups, np.float32)
    return between_convolutions(*nodes, grouped=[0, groups, -1], ones=ones, zeros=0 * ones)


def plain_mean(x, name):
    return [node("ReduceMean", x, name, axes=[1, 2, 4])]


def masked_mean(x, name):
    steps = [
        ("Shape", x, "#shape"),
        ("Expand", "one #shape", "#mask"),
        ("Mul", f"#mask {x}", "#masked"),
        ("ReduceSum", "#masked axes", "#sum"),
        ("ReduceSum", "#mask axes", "#count"),
        ("Div", "#sum #count", "#quotient"),
        ("Equal", "#count zero", "#empty"),
        ("Where", "#empty zero #quotient", "#"),
    ]
    return [node(*(text.replace("#", name) for text in step)) for step in steps]


def keras_group_norm(mean, shift):
    nodes = [
        node("Transpose", "h", "nhwc", perm=[0, 2, 3, 1]),
        node("Reshape", "nhwc grouped", "a"),
        *mean("a", "mean"),
        node("Sub", "a mean", "centred"),
        node("Mul", "centred centred", "square"),
        *mean("square", "variance"),
        node("Add", "variance epsilon", "raised"),
        node("Sqrt", "raised", "deviation"),
        node("Reciprocal", "deviation", "inverse"),
        *(node("Reshape", f"{name} vector", f"{name}s") for name in ("gamma", "beta")),
        node("Mul", "inverse gammas", "factor"),
        node("Mul", "a factor", "scaled"),
        *shift,
        node("Add", "scaled shift", "b"),
        node("Reshape", "b whole", "c"),
        node("Tanh", "c", "d"),
        node("Transpose", "d", "g", perm=[0, 3, 1, 2]),
    ]
    return between_convolutions(
        *nodes, grouped=[0, 6, 7, 2, 4], vector=[1, 1, 1, 2, 4], whole=[0, 6, 7, 8], axes=[1, 2, 4]
    )


GROUP_NORMS = {
    **{f"torch-{groups}": torch_group_norm(groups) for groups in (1, 2, 8)},
    "keras-2": keras_group_norm(masked_mean, [node("Mul", "mean factor", "m"), node("Sub", "betas m", "shift")]),
    "keras-3": keras_group_norm(
        plain_mean, [node("Neg", "mean", "n"), node("Mul", "n factor", "m"), node("Add", "m betas", "shift")]
    ),
}


@pytest.mark.parametrize("name", GROUP_NORMS)
def test_group_norm_is_recognised_and_trains_its_scale_and_shift(name):
    model = GROUP_NORMS[name]
    found = steps(model)
    assert {step[0] for step in found} == {"conv", "group_norm"}
    assert found[-2][-1] == "tanh"
    assert set(ac.load(model).state_dict()) == {"w", "v", "gamma", "beta"}
    assert_gradient_matches_differences(model)


def test_a_channel_shuffle_is_one_copy():
    model = between_convolutions(
        node("Reshape", "h grouped", "a"),
        node("Transpose", "a", "b", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "b whole", "g"),
        grouped=[0, 2, 4, 6, 7],
        whole=[0, 8, 6, 7],
    )
    assert steps(model) == [("conv",), ("reorder",), ("conv",)]
    assert_gradient_matches_differences(model)


POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}


@pytest.mark.parametrize(
    ("nodes", "is_absorbed"),
    [
        ([node("Pad", "h same", "p"), node("Conv", "p w", "g", strides=[2, 2], pads=[1, 0, 0, 0])], True),
        ([node("Pad", "h same", "p"), node("AveragePool", "p", "g", ceil_mode=1, **POOL)], True),
        ([node("Pad", "h same least", "p"), node("MaxPool", "p", "g", **POOL)], True),
        ([node("Relu", "h", "r"), node("Pad", "r same", "p"), node("MaxPool", "p", "g", **POOL)], True),
        ([node("Pad", "h same", "p"), node("MaxPool", "p", "g", **POOL)], False),
        ([node("Pad", "h same one", "p"), node("Conv", "p w", "g")], False),
        ([node("Pad", "h same", "p", mode="reflect"), node("Conv", "p w", "g")], False),
        ([node("Pad", "h same", "p"), node("AveragePool", "p", "g", pads=[1] * 4, **POOL)], False),
    ],
)
def test_padding_goes_into_the_next_window_where_that_changes_nothing(nodes, is_absorbed):
    model = between_convolutions(*nodes)
    assert (len(steps(model)) == 3) == is_absorbed


def test_same_padding_that_is_computed_from_the_shape_folds_into_the_convolution():
    nodes = [
        node("Shape", "h", "shape"),
        node("Cast", "shape", "sizes", to=1),
        node("Sub", "limits sizes", "lacking"),
        node("Clip", "lacking zero", "amounts"),
        node("Cast", "amounts", "ends", to=7),
        node("Concat", "starts ends", "pads", axis=0),
        node("Pad", "h pads", "p"),
        node("Conv", "p w", "g", strides=[2, 2]),
    ]
    model = between_convolutions(*nodes, limits=np.float32([0, 0, 7, 7]), starts=[0] * 4)
    assert steps(model) == [("conv",), ("conv", "pad"), ("conv",)]


def residual_block(is_nhwc):
    """With a pair of transposes around every operator that has no NHWC form."""
    nodes, vector = [], [8] if is_nhwc else [8, 1, 1]

    def nchw(op, inputs, output, **attrs):
        first, *others = inputs.split()
        if not is_nhwc:
            return nodes.append(node(op, inputs, output, **attrs))
        nodes.append(node("Transpose", first, f"{output}/in", perm=[0, 3, 1, 2]))
        nodes.append(node(op, " ".join([f"{output}/in", *others]), f"{output}/out", **attrs))
        nodes.append(node("Transpose", f"{output}/out", output, perm=[0, 2, 3, 1]))

    def arranged(sizes):
        return [sizes[axis] for axis in ((0, 2, 3, 1) if is_nhwc else range(4))]

    channels, pixels = (3, [1, 2]) if is_nhwc else (1, [2, 3])
    nodes.append(node("Pad", "x border", "padded"))
    nchw("Conv", "padded w", "a")
    nodes += [node("Add", "a bias", "b"), node("Sigmoid", "b", "c"), node("Mul", "b c", "d")]
    nchw("Conv", "d v", "e")
    nchw("BatchNormalization", "e gamma beta mean variance", "f")
    nodes += [node("Add", "f d", "g"), node("Tanh", "g", "h"), node("ReduceMean", "h", "i", axes=pixels)]
    nchw("Conv", "i v", "j")
    nodes += [node("Mul", "h j", "k"), node("Concat", "k d", "l", axis=channels)]
    nchw("AveragePool", "l", "m", kernel_shape=[2, 2])
    nodes += [node("Split", "m", "n o", axis=channels), node("Softmax", "n", "p", axis=channels), node("Add", "p o")]
    stored = {"border": 2 * arranged([0, 0, 1, 1]), "bias": normal(8).reshape(vector)}
    stored |= {"mean": normal(8, seed=5), "variance": 1 + normal(8, seed=6) ** 2}
    return build(nodes, {"x": arranged(["n", 8, 6, 7])}, stored={**STORED, **stored})


def test_an_nhwc_export_takes_the_steps_of_an_nchw_one_and_has_its_gradients():
    models, inputs = [residual_block(False), residual_block(True)], [X, np.ascontiguousarray(X.transpose(0, 2, 3, 1))]
    first, second = ([set(step) for step in steps(model, x)] for model, x in zip(models, inputs, strict=True))
    assert first == second
    first, second = (
        ac.Session(model).gradients(x, loss=lambda y, _: (y * y).sum())[1]
        for model, x in zip(models, inputs, strict=True)
    )
    assert first.keys() == second.keys() == {"w", "v", "bias", "gamma", "beta"}
    assert_close(tuple(second[name].ravel() for name in first), tuple(each.ravel() for each in first.values()), 1e-4)


def test_a_position_embedding_that_is_reshaped_to_the_images_size_loads_and_trains():
    """As DINOv2's."""
    nodes = [
        node("Shape", "x", "sides", start=2),
        node("Concat", "one sides rest", "shape", axis=0),
        node("Reshape", "positions shape", "grid"),
        node("Transpose", "grid", "planes", perm=[0, 3, 1, 2]),
        node("Conv", "x w", "patches"),
        node("Add", "patches planes", "tokens"),
        node("Conv", "tokens w"),
    ]
    stored = {"one": [1], "rest": [-1], "positions": normal(1, 6, 4), "w": normal(4, 4, 1, 1)}
    model, x = build(nodes, {"x": ("n", 4, "h", "w")}, stored=stored), normal(2, 4, 2, 3)
    assert_close(ac.Session(model).run(x), runtime(model)(x))
    assert set(ac.load(model).state_dict()) == {"positions", "w"}
