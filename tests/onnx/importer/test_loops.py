"""Loop, Scan and sequences."""

import _thread
import pickle
import threading

import numpy as np
import pytest

import anyconv as ac
from anyconv.compiler import pipeline
from onnx import TensorProto, ValueInfoProto, helper
from onnx_oracle import assert_close, build, choice, graph, node, normal, one_by_one, runtime, saved, shaped, typed
from placements import PLACES


def loop(inputs, outputs, nodes, carried, results, counters="i go", rank=0, **attrs):
    """In the body, `counters` are the iteration and the condition. The first result is the next condition."""
    kinds = dict(zip(counters.split(), (TensorProto.INT64, TensorProto.BOOL), strict=True))
    ports = [helper.make_tensor_value_info(name, kind, [1] * rank) for name, kind in kinds.items()]
    ports += [ValueInfoProto(name=name) for name in carried.split()]
    return node("Loop", inputs, outputs, body=graph(nodes, results, ports), **attrs)


AGAIN = node("Identity", "go", "again")


def refiner(trips="count"):
    """A convolution on its own result, `count` times. It gives the last image, and each one's mean."""
    body = [
        AGAIN,
        node("Conv", "image w", "mixed", pads=[1] * 4),
        node("Tanh", "mixed", "next"),
        node("ReduceMean", "next", "mean", axes=[2, 3], keepdims=0),
    ]
    nodes = [loop(f"{trips} - x", "y means", body, "image", "again next mean")]
    inputs = {"x": ("n", 3, 6, 6)} | ({"count": ()} if trips == "count" else {})
    model = build(nodes, inputs, "y means", {"w": normal(3, 3, 3, 3) / 9, "three": 3, "many": 3000})
    return shaped(typed(model, count=np.int64), y=("n", 3, 6, 6), means=("trips", "n", 3))


def test_a_body_is_planned_once_for_any_number_of_iterations(plans):
    session, run, x = ac.Session(refiner()), runtime(refiner()), normal(2, 3, 6, 6)
    for count in map(np.array, (7, 1, 4)):
        assert_close(session.run(x, count), run(x, count))
    assert len(plans) == 2


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")  # the loop around the body does
def test_a_body_runs_on_the_sessions_device(monkeypatch):
    device, devices, compile_ = PLACES[-1].device(), set(), pipeline._compile

    def watched(*arguments):
        plan = compile_(*arguments)
        devices.update(row.device for row in plan.rows if row.layer == "y/mixed")
        return plan

    monkeypatch.setattr(pipeline, "_compile", watched)
    x, count = normal(2, 3, 6, 6), np.array(3)
    assert_close(ac.Session(refiner(), device, backend="opencl").run(x, count), runtime(refiner())(x, count))
    assert devices
    assert "cpu" not in devices


def test_a_loop_of_no_iterations_gives_its_inputs_and_empty_stacks():
    x = normal(2, 3, 6, 6)
    assert_close(ac.Session(refiner()).run(x, 0), (x, np.zeros((0, 2, 3), np.float32)))


def test_a_short_loop_of_known_length_is_unrolled_and_trains():
    session, x = ac.Session(refiner("three")), normal(2, 3, 6, 6)
    assert_close(session.run(x), runtime(refiner("three"))(x))
    assert "tail" not in {row.op for row in session.explain(x)}
    assert list(session.model.state_dict()) == ["w"]
    ac.check_gradients(session.model, x)


def test_a_long_loop_is_not_unrolled():
    assert [row.op for row in ac.Session(refiner("many")).explain(normal(1, 3, 6, 6))][-1] == "tail"


def over_the_batch():
    """As TensorFlow's detectors prepare their images, before the whole network."""
    body = [AGAIN, node("Gather", "x i", "image"), node("Neg", "image", "prepared")]
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        loop("batch -", "images", body, "", "again prepared"),
        node("Conv", "images w"),
    ]
    return shaped(build(nodes, {"x": ("n", 3, 4, 4)}, stored={"zero": 0, "w": normal(2, 3, 3, 3)}), y=("n", 2, 2, 2))


def over_detections():
    """As Mask R-CNN pastes its masks: a result that grows, and sizes that differ in each iteration."""
    body = [
        AGAIN,
        node("Gather", "kept i", "row"),
        node("Exp", "row", "big"),
        node("Unsqueeze", "i first", "at"),
        node("Slice", "big first at", "head"),
        node("Concat", "all head", "longer", axis=0),
    ]
    nodes = [
        node("ReduceMean", "x", "means", axes=[1], keepdims=0),
        node("Greater", "means nothing", "passed"),
        node("Compress", "x passed", "kept", axis=0),
        node("Shape", "kept", "shape"),
        node("Gather", "shape zero", "count"),
        loop("count - empty", "y", body, "all", "again longer"),
    ]
    stored = {"zero": 0, "first": [0], "nothing": np.float32(0), "empty": np.zeros(0, np.float32)}
    return shaped(build(nodes, {"x": ("n", 5)}, stored=stored), y=("length",))


def until_small():
    """A while loop with an If and another Loop inside, whose counters are vectors."""
    halving = [node("Identity", "on", "further"), node("Mul", "part half", "less")]
    inner = loop("two - value", "quarter", halving, "part", "further less", counters="j on", rank=1)
    body = [
        node("ReduceMax", "value", "peak", keepdims=0),
        node("Greater", "peak ten", "is_large"),
        choice("is_large", [inner], [node("Mul", "value half", "halved")], "next"),
        node("Greater", "peak half", "again"),
    ]
    stored = {"two": 2, "half": np.float32(0.5), "ten": np.float32(10), "start": True}
    nodes = [node("Exp", "x", "large"), loop("- start large", "y", body, "value", "again next")]
    return shaped(build(nodes, {"x": ("n", 5)}, stored=stored), y=("n", 5))


def collected():
    """A list that a loop appends to, as TorchScript writes it."""
    body = [
        AGAIN,
        node("SequenceAt", "rows i", "row"),
        node("MatMul", "row w", "mapped"),
        node("SequenceInsert", "list mapped zero", "longer"),
    ]
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("ArgMax", "x", "places", keepdims=0),
        node("ReduceMax", "places", "count", keepdims=0),
        node("SequenceEmpty", "", "none"),
        loop("count - none", "some", body, "list", "again longer"),
        node("SequenceErase", "some", "fewer"),
        node("ConcatFromSequence", "fewer", axis=-1, new_axis=1),
    ]
    return shaped(build(nodes, {"x": ("n", 5)}, stored={"zero": 0, "w": normal(5, 3)}), y=(3, "length"))


def scanned():
    body = [node("MatMul", "state w", "mixed"), node("Add", "mixed column", "sum"), node("Tanh", "sum", "next")]
    body = graph([*body, node("Neg", "next", "out")], "next out", [ValueInfoProto(name=n) for n in ("state", "column")])
    directions = {"scan_input_directions": [1], "scan_output_directions": [1], "scan_output_axes": [-1]}
    nodes = [node("Scan", "start x", "last y", body=body, num_scan_inputs=1, **directions)]
    return shaped(build(nodes, {"x": ("n", 5)}, stored={"start": normal(5), "w": normal(5, 5) / 5}), y=(5, "n"))


def in_pieces():
    """PyTorch's `tensor_split` of a dynamic side."""
    nodes = [
        node("Shape", "x", "height", end=1),
        node("Div", "height two", "half"),
        node("Sub", "height half", "rest"),
        node("Concat", "rest half", "sizes", axis=0),
        node("SplitToSequence", "x sizes", "parts"),
        node("SequenceAt", "parts last", "bottom"),
        node("MatMul", "bottom w"),
    ]
    return shaped(build(nodes, {"x": ("n", 5)}, stored={"two": 2, "last": -1, "w": normal(5, 3)}), y=("half", 3))


MODELS = {
    over_the_batch: [(1, 3, 4, 4), (3, 3, 4, 4)],
    over_detections: [(1, 5), (12, 5)],
    until_small: [(2, 5), (40, 5)],
    collected: [(7, 5), (9, 5)],
    scanned: [(3, 5), (900, 5)],
    in_pieces: [(4, 5), (7, 5)],
}


@pytest.mark.parametrize("make", MODELS)
def test_a_model_runs_and_is_saved_as_onnx_runtime_reads_it(make, tmp_path):
    model, run = pickle.loads(pickle.dumps(ac.load(make()))), runtime(make())
    inputs = [normal(*shape) * 2 for shape in MODELS[make]]
    runs = [ac.Session(model).run]
    for shapes in (None, [("n", *inputs[0].shape[1:])]):
        path = saved(model, tmp_path, input_shapes=shapes)
        runs += [runtime(path), ac.Session(path).run]
    for x in inputs:
        assert_close(tuple(each(x) for each in runs), (run(x),) * len(runs))


@pytest.mark.parametrize("make", [over_the_batch, in_pieces])
def test_what_shapes_decide_leaves_no_tail(make):
    assert "tail" not in {row.op for row in ac.Session(make()).explain(normal(*MODELS[make][1]))}


def test_a_result_that_grows_does_not_make_the_body_be_planned_again(plans):
    ac.Session(over_detections()).run(np.ones((30, 5)))
    assert len(plans) <= 3  # the model, the first iteration, and all later ones


def test_a_file_in_any_order_keeps_its_bodies():
    model, x = until_small(), normal(40, 5) * 2
    expected = runtime(model)(x)
    for each in (model.graph.node[1].attribute[0].g, model.graph):
        each.node.reverse()
    assert_close(ac.Session(model).run(x), expected)


def test_a_file_for_one_sample_with_a_sequence_takes_a_batch():
    nodes = [node("SplitToSequence", "x", "parts", axis=1), node("SequenceErase", "parts", "fewer")]
    model = build([*nodes, node("ConcatFromSequence", "fewer", axis=2)], {"x": (1, 3, 2)})
    assert_close(ac.Session(model).run(normal(4, 3, 2)), one_by_one(runtime(model), normal(4, 3, 2)))


@pytest.mark.parametrize("sizes", [1, [1, 1, 1]])
def test_a_split_by_the_scalar_one_can_drop_its_axis_as_pytorchs_unbind_needs(sizes):
    nodes = [node("SplitToSequence", "x sizes", "parts", axis=1, keepdims=0), node("SequenceAt", "parts last")]
    model, x = build(nodes, {"x": (2, 3, 4)}, stored={"sizes": sizes, "last": -1}), normal(2, 3, 4)
    assert_close(ac.Session(model).run(x), runtime(model)(x))


def test_sequences_go_in_and_out_as_lists(tmp_path):
    model = build([node("SequenceInsert", "list x", "y")], {"list": None, "x": (2,)})
    for port in (model.graph.input[0], model.graph.output[0]):
        port.CopyFrom(helper.make_tensor_sequence_value_info(port.name, TensorProto.FLOAT, None))
    session = ac.Session(saved(ac.load(model), tmp_path))
    for given in ([], [normal(3), normal(1, 4)]):
        found = session.run(given, normal(2))
        assert isinstance(found, list)
        assert_close(tuple(found), (*given, normal(2)))
    with pytest.raises(ac.ShapeError, match="takes a list of arrays"):
        session.run(normal(3, 2), normal(2))


def test_each_iteration_draws_new_random_numbers_that_follow_the_seed():
    body = [AGAIN, node("RandomNormal", "", "draws", shape=[500])]
    model = typed(build([loop("count -", "y", body, "", "again draws")], {"count": ()}), count=np.int64)
    session, runs = ac.Session(model), []
    for seed in (1, 1, 2):
        ac.seed(seed)
        runs.append(session.run(3))
    assert np.array_equal(runs[0], runs[1])
    assert np.abs(np.corrcoef(np.vstack(runs[1:])) - np.eye(6)).max() < 0.2


def test_a_loop_with_no_end_can_be_interrupted_and_the_session_lives_on():
    session, x = ac.Session(refiner()), normal(1, 3, 6, 6)
    expected = session.run(x, 2)
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        session.run(x, 2**62)
    assert_close(session.run(x, 2), expected)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([loop("- - x x", "y", [AGAIN], "a", "again a")], "one input for each"),
        ([loop("- - x", "y", [AGAIN], "a", "again")], "gives each carried value"),
        ([loop("- - x", "y", [AGAIN], "a", "again a", axis=1)], 'invalid attribute, "axis"'),
        ([loop("x - x", "y", [AGAIN], "a", "again a")], "integer as its trip count"),
        ([node("SplitToSequence", "x", "s"), node("SequenceAt", "s nine")], "no position 9 in a sequence of length 3"),
        ([node("SplitToSequence", "x", "s"), node("Relu", "s")], "expects a tensor, got a sequence"),
        ([node("SequenceAt", "x nine")], "expects a sequence"),
    ],
)
def test_a_mistake_is_named(nodes, cause):
    with pytest.raises(ac.Error, match=cause):
        ac.Session(build(nodes, {"x": (3,)}, stored={"nine": 9})).run(normal(3))
