import subprocess
import sys

import numpy as np
import pytest

import anyconv as ac
import onnx
from onnx_oracle import assert_close, build, node, normal, runtime, saved, shaped, typed


def dense():
    return build([node("MatMul", "x w", "h"), node("Relu", "h")], {"x": ("n", 40)}, stored={"w": normal(40, 30)})


def test_importing_anyconv_imports_neither_onnx_nor_the_hub():
    program = "import sys, anyconv; sys.exit(bool({'onnx', 'huggingface_hub'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_path_bytes_and_a_proto_load_alike(tmp_path):
    model, path, x = dense(), tmp_path / "m.onnx", normal(2, 40)
    onnx.save(model, path)
    for source in (path, str(path), path.read_bytes(), model):
        assert_close(ac.Session(ac.load(source)).run(x), np.maximum(x @ normal(40, 30), 0))


def test_external_data_is_found_beside_the_model(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="m.data")
    np.testing.assert_array_equal(ac.load(path).state_dict()["w"], normal(40, 30))
    with pytest.raises(ac.ModelError, match="by its path"):
        ac.load(path.read_bytes())
    (tmp_path / "m.data").write_bytes(b"too short")
    with pytest.raises(ac.ModelError, match='"w"'):
        ac.load(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(ac.ModelError, match=r"m\.data"):
        ac.load(path)


@pytest.mark.parametrize("location", ["../m.data", "x" * 3000], ids=["outside", "too long"])
def test_external_data_that_cannot_be_in_the_models_folder_is_refused(location, tmp_path):
    model = dense()
    (tmp_path / "inner").mkdir()
    (tmp_path / "m.data").write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "m.data")
    model.graph.initializer[0].external_data[0].value = location
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ac.ModelError, match='"w"'):
        ac.load(tmp_path / "inner" / "m.onnx")


def external(folder):
    folder.mkdir(parents=True)
    onnx.save(dense(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx", folder / "m.data"


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_external_data_that_is_a_link_out_of_the_models_folder_is_refused(link, tmp_path):
    model, data = external(tmp_path / "model")
    getattr(data, link)(data.rename(tmp_path / "private"))
    with pytest.raises(ac.ModelError, match="out of the model's folder"):
        ac.load(model)


def test_external_data_behind_a_link_to_another_folder_is_refused(tmp_path):
    external(tmp_path / "private")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "sub").symlink_to(tmp_path / "private")
    file = onnx.load(tmp_path / "private" / "m.onnx", load_external_data=False)
    file.graph.initializer[0].external_data[0].value = "sub/m.data"
    (tmp_path / "model" / "m.onnx").write_bytes(file.SerializeToString())
    with pytest.raises(ac.ModelError, match="out of the model's folder"):
        ac.load(tmp_path / "model" / "m.onnx")


def test_a_model_and_its_data_in_the_hugging_face_cache_load(tmp_path):
    model, data = external(tmp_path / "snapshots" / "0123" / "onnx")
    (tmp_path / "blobs").mkdir()
    for path, digest in ((model, "aa"), (data, "bb")):
        path.rename(tmp_path / "blobs" / digest)
        path.symlink_to(f"../../../blobs/{digest}")
    np.testing.assert_array_equal(ac.load(model).state_dict()["w"], normal(40, 30))

    data.unlink()
    data.symlink_to((tmp_path / "blobs" / "bb").rename(tmp_path / "private"))
    with pytest.raises(ac.ModelError, match="out of the model's folder"):
        ac.load(model)


def test_float64_ends_keep_their_type():
    result = ac.Session(build([node("Neg", "x")], {"x": (2,)}, dtype=onnx.TensorProto.DOUBLE)).run([1, 2])
    assert_close(result, np.array([-1.0, -2.0]))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64", "bool", "float16"])
@pytest.mark.parametrize("shapes", [None, [("batch", 3)]])
def test_ends_of_any_type_keep_it_through_running_and_saving(dtype, shapes, tmp_path):
    nodes = [node("Transpose", "x"), node("Cast", "x", "f", to=onnx.TensorProto.FLOAT), node("Neg", "f", "z")]
    model = shaped(typed(build(nodes, {"x": ("n", 3)}, "y z"), x=dtype, y=dtype), y=(3, "n"), z=("n", 3))
    x = np.array([[0, 1, 200], [5, 0, 7]]).astype(dtype)
    expected = x.T, -x.astype(np.float32)
    assert_close(ac.Session(model).run(x.tolist()), expected)
    assert_close(runtime(saved(ac.load(model), tmp_path, input_shapes=shapes))(x), expected)


def test_local_functions_are_inlined():
    model = build([node("Square", "x", domain="local")], {"x": (3,)})
    model.functions.append(
        onnx.helper.make_function("local", "Square", ["a"], ["b"], [node("Mul", "a a", "b")], model.opset_import)
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert_close(ac.Session(model).run(normal(3)), normal(3) ** 2)


def test_thousands_of_nodes_load_in_any_order():
    nodes = [node("Identity", f"t{index}", f"t{index + 1}") for index in reversed(range(3000))]
    assert_close(ac.Session(build([node("Neg", "t3000"), *nodes], {"t0": (3,)})).run(normal(3)), -normal(3))


def test_a_file_that_cannot_be_opened_gives_an_error_of_both_kinds(tmp_path):
    for load in (ac.load, ac.Session, ac.layers.Linear(2, 2).load_state_dict):
        with pytest.raises(ac.ModelError, match=r"absent\.onnx") as raised:
            load(tmp_path / "absent.onnx")
        assert isinstance(raised.value, FileNotFoundError)
        with pytest.raises(ac.ModelError, match="cannot be read"):
            load(tmp_path)


def test_a_file_that_is_cut_off_anywhere_is_refused():
    contents = build([node("Relu", "x")], {"x": (3,)}).SerializeToString()
    for length in range(1, len(contents)):
        with pytest.raises(ac.ModelError, match="cut off"):
            ac.load(contents[:length])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x b", "a"), node("Relu", "a", "b"), node("Relu", "b")], "cycle"),
        ([node("Relu", "ghost")], "ghost"),
        ([node("Relu", "x", "other")], 'output "y"'),
        ([node("Relu", "x"), node("Neg", "x")], "already"),
        ([node("Relu", "x x", name="twice")], 'Relu "twice"'),
        ([node("Relu", "x", slope=2)], "slope"),
        ([node("Concat", "x - x", axis=0)], "no name"),
        ([node("MaxPool", "x")], "kernel_shape"),
        ([node("Softmax", "x", axis=1.5)], "axis"),
        ([node("ReduceSum", "x", keepdims=2)], "0 or 1"),
        ([node("Add", "x", body=onnx.GraphProto(name="stray"))], 'Add "y" is invalid'),
    ],
)
def test_an_invalid_graph_is_refused_with_the_cause(nodes, cause):
    with pytest.raises(ac.ModelError, match=cause):
        ac.load(build(nodes, {"x": (3,)}))


def test_bytes_that_are_no_text_are_refused_in_a_name_and_replaced_in_metadata():
    model = build([node("Neg", "x")], {"x": ("batch",)})
    onnx.helper.set_model_props(model, {"kind": "cats"})
    assert ac.load(model.SerializeToString().replace(b"cats", b"c\xffts")).metadata == {"kind": "c\ufffdts"}
    with pytest.raises(ac.ModelError, match="not text"):
        ac.load(model.SerializeToString().replace(b"batch", b"b\xfftch"))


def test_a_size_that_does_not_match_its_data_is_refused():
    model = dense()
    model.graph.initializer[0].dims[0] = 10**12
    with pytest.raises(ac.ModelError, match='"w"'):
        ac.load(model)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ConstantOfShape", "square", "c")],
        [node("Expand", "one square", "c")],
        [node("Range", "zero huge one", "c")],
        [node("Tile", "one_by_one square", "c")],
        [
            node("Expand", "one row", "a"),
            node("Cast", "a", "i", to=7),
            node("Sub", "i i", "j"),
            node("Gather", "a j", "c"),
        ],
        [node("Expand", "one row", "a"), node("Transpose", "a", "b"), node("Add", "a b", "c")],
        [node("Expand", "one row", "a"), node("Pad", "a pads", "c")],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_a_constant_of_a_terabyte_is_refused(nodes):
    numbers = {"zero": np.float32(0), "one": np.float32(1), "huge": np.float32(1e12)}
    stored = {"square": [10**6] * 2, "row": [1, 10**6], "pads": [10**6, 0, 0, 0], "one_by_one": normal(1, 1), **numbers}
    model = build([*nodes, node("Add", "x c")], {"x": (1,)}, stored=stored)
    with pytest.raises(ac.ModelError, match="elements"):
        ac.load(model) if len(nodes) == 1 else ac.Session(model).run([1])


@pytest.mark.parametrize(
    "call", [node("Sub", "x x"), node("Neg", "x"), node("Sign", "x"), node("ReduceSum", "x"), node("MatMul", "x x")]
)
def test_arithmetic_on_booleans_is_refused(call):
    with pytest.raises(ac.ShapeError, match="expects numbers"):
        ac.Session(build([call], {"x": (2,)}, dtype=onnx.TensorProto.BOOL)).run([True, False])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Cast", "x", "f", to=7), node("Expand", "f vast", "g"), node("ReduceSum", "g")],
        [node("Cast", "x", "f", to=2), node("ConvInteger", "f f", pads=[2**24] * 4, strides=[2**24] * 2)],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_a_numpy_step_that_would_fill_the_memory_is_refused_with_the_bytes_needed(nodes):
    with pytest.raises(ac.DeviceError, match=r"needs [\d,]{15,} bytes"):
        ac.Session(build(nodes, {"x": (1, 1, 1, 1)}, stored={"vast": [2**40]})).run(np.ones((1, 1, 1, 1)))


def test_one_error_lists_everything_that_is_missing():
    nodes = [
        node("Det", "x", "a", name="first"),
        node("Det", "a", "b", name="second"),
        node("Mystery", "b", "c", name="third", domain="com.example"),
        node("BatchNormalization", "c x x x x", "d m v saved w", name="fourth"),
        node("Cast", "saved", "e", name="fifth", to=onnx.TensorProto.UINT8),
        node("Cast", "e", name="sixth", to=onnx.TensorProto.BFLOAT16),
    ]
    with pytest.raises(ac.UnsupportedError) as raised:
        ac.load(build(nodes, {"x": (3,)}, opset=13))
    assert str(raised.value).splitlines()[1:] == [
        '  BatchNormalization with 4 outputs: "fourth"',
        '  Cast to bfloat16: "sixth"',
        '  Det: "first", "second"',
        '  com.example.Mystery: "third"',
    ]


def test_a_classifier_that_ends_in_a_map_of_labels_runs_once_it_is_cut():
    nodes = [
        node("Softmax", "x", "scores"),
        node("ZipMap", "scores", "y", name="zip", domain="ai.onnx.ml", classlabels_strings=["cat", "dog"]),
        node("ArgMax", "scores", "best", axis=1),
        node("Gather", "names best", "label"),
    ]
    file = build(nodes, {"x": ("n", 2)}, "y label", stored={"names": np.array(["cat", "dog"], object)})
    scores = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, file.graph.output[0].type)
    file.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    file.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.STRING
    model = ac.load(file)
    assert_close(ac.Session(model.cut(["scores"])).run([[0, np.log(3)]]), np.float32([[0.25, 0.75]]))
    with pytest.raises(
        ac.UnsupportedError, match=r'(?s)`cut`.* ends in "scores", "best"\..*of string: "names".*ZipMap: "zip"'
    ):
        ac.Session(model)


@pytest.mark.parametrize("opset", [6, 999])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(ac.UnsupportedError, match=f"opset {opset}"):
        ac.load(build([node("Add", "x x")], {"x": (3,)}, opset=opset))


def test_a_shape_error_names_the_node_within_its_model():
    inner = ac.load(build([node("MatMul", "x w", name="fc")], {"x": ("n", "c")}, stored={"w": normal(4, 2)}))
    with pytest.raises(ac.ShapeError, match=r'MatMul "1\.fc"'):
        ac.Session(ac.Sequential(ac.layers.ReLU(), inner)).run(normal(2, 5))


def test_metadata_survives_loading_and_saving(tmp_path):
    source = dense()
    onnx.helper.set_model_props(source, {"classes": "cat,dog"})
    source.doc_string, source.model_version = "Tells pets apart.", 7
    model = ac.load(source)
    model.metadata["trained"] = "yes"
    ac.save(model, tmp_path / "m.onnx")
    written = onnx.load(tmp_path / "m.onnx")
    assert (written.doc_string, written.model_version) == ("Tells pets apart.", 7)
    assert ac.load(tmp_path / "m.onnx").metadata == {"classes": "cat,dog", "trained": "yes"}
    assert_close(runtime(tmp_path / "m.onnx")(normal(3, 40)), runtime(source)(normal(3, 40)))
