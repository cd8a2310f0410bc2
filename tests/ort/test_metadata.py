import onnxruntime
import pytest

import anyconv.ort
import onnx
from onnx import TensorProto, helper
from onnx_oracle import build, node, normal, shaped, typed

FIELDS = ("producer_name", "graph_name", "domain", "description", "graph_description", "version", "custom_metadata_map")


def described(ort, model, configure=lambda options: None):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    configure(options)
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    ports = [[(port.name, port.type, port.shape, str(port)) for port in group] for group in groups]
    return ports, {name: getattr(session.get_modelmeta(), name) for name in FIELDS}


def assert_alike(*arguments):
    assert described(anyconv.ort, *arguments) == described(onnxruntime, *arguments)


def classifier(shape=("batch", 3, "height", "width")):
    nodes = [node("Conv", "x w", "map", strides=[2, 2]), node("GlobalAveragePool", "map", "mean")]
    return build([*nodes, node("Flatten", "mean")], {"x": shape}, "y map", {"w": normal(40, 3, 3, 3)})


@pytest.mark.parametrize(
    ("given", "declared"),
    [
        ((-1, 0, None, "k"), (-1, None, None, None)),
        (None, None),
        ((), ()),
        ((None, 3), None),
        (("n", 3), ("a", "b")),
        (("n", 3), (2, None)),
        ((2, 3), (2, 4)),
        (("n", 3), (2,)),
        (None, ("n", 3)),
    ],
)
def test_declared_and_inferred_shapes_are_merged(given, declared):
    assert_alike(shaped(build([node("Relu", "x")], {"x": given}), y=declared))


@pytest.mark.parametrize("shape", [("batch", 3, "height", "width"), (1, 3, 9, 11), (-1, 3, -1, 11)])
def test_shapes_are_inferred_through_weights(shape):
    assert_alike(classifier(shape))


@pytest.mark.parametrize("dtype", ["float16", "float32", "bool", "int8", "uint8", "int32", "int64", "uint64"])
def test_types_have_the_same_strings(dtype):
    assert_alike(typed(build([node("Identity", "x")], {"x": (2,)}), x=dtype, y=dtype))


def test_a_float64_input_has_the_same_string():
    assert_alike(typed(build([node("Cast", "x", to=TensorProto.FLOAT)], {"x": (2,)}), x="float64"))


def test_value_infos_fill_in_what_inference_cannot_know():
    model = build([node("NonZero", "x", "found"), node("Neg", "found")], {"x": (2, 3)})
    shaped(typed(model, y="int64"), y=("axes", None))
    model.graph.value_info.append(helper.make_tensor_value_info("found", TensorProto.INT64, ("axes", "count")))
    model.graph.value_info.append(model.graph.output[0])
    assert_alike(model)


def test_an_undeclared_type_is_inferred():
    model = build([node("ArgMax", "x")], {"x": (2, 3)})
    model.graph.output[0].ClearField("type")
    assert_alike(model)


@pytest.mark.parametrize("ir_version", [3, 4])
def test_an_initializer_among_the_inputs_is_overridable_since_ir_version_4(ir_version):
    model = build([node("Add", "x w")], {"w": (3,), "x": (3,)}, stored={"w": normal(3)}, opset=8)
    model.ir_version = ir_version
    assert_alike(model)


def test_the_values_of_an_overridable_initializer_decide_no_shape():
    model = build([node("Reshape", "x sizes")], {"x": (6,), "sizes": (2,)}, stored={"sizes": [2, 3]})
    assert_alike(shaped(typed(model, sizes="int64"), y=("rows", "columns")))


def test_free_dimensions_are_fixed_by_name_and_by_denotation():
    def configure(options):
        options.add_free_dimension_override_by_denotation("data_batch", 2)
        options.add_free_dimension_override_by_name("height", 9)
        options.add_free_dimension_override_by_name("absent", 5)

    model = classifier()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert_alike(model, configure)


def test_the_header_and_the_custom_metadata_are_reported():
    model = classifier()
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "About it", 7
    model.graph.doc_string = "About the graph"
    helper.set_model_props(model, {"character": "a\n字\n", "stride": "32"})
    assert_alike(model)


@pytest.mark.parametrize("name", ["mnist", "face_slim_320", "ppocr_direction", "squeezenet_fp16"])
def test_third_party_files_are_described_alike(models_dir, name):
    assert_alike(models_dir / f"{name}.onnx")


def test_editing_what_was_reported_changes_nothing(ort):
    session = ort.InferenceSession(classifier().SerializeToString())
    session.get_inputs()[0].shape[0] = 1
    session.get_modelmeta().custom_metadata_map["key"] = "value"
    assert session.get_inputs()[0].shape[0] == "batch"
    assert session.get_modelmeta().custom_metadata_map == {}
