"""ONNX's own backend tests, through `anyconv.onnx_backend`. None of them downloads anything.

A node test must pass if all its tensors are float32, bool or integers, and all its operators are in our field.
Any other must pass or raise UnsupportedError.
"""

import warnings

import numpy as np
import pytest
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests

import anyconv as ac
import onnx
from anyconv import onnx_backend
from onnx_oracle import build, node, normal
from placements import PLACES

FIELD = {
    "element-wise": """
        Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp
        Expm1 Floor GeGLU Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
        LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid
        Sign Sin Sinh Softplus Softsign Sqrt Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu Where Xor""",
    "shapes": """
        CenterCropPad Concat Constant ConstantOfShape DepthToSpace Expand EyeLike Flatten OneHot Pad Range Reshape
        ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze""",
    "control flow": """
        ConcatFromSequence If Loop Scan SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SequenceMap SplitToSequence""",
    "indices": """
        Compress Gather GatherElements GatherND NonMaxSuppression NonZero Scatter ScatterElements ScatterND TopK
        Unique""",
    "windows": """
        AveragePool Col2Im Conv ConvTranspose DeformConv GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool
        MaxUnpool""",
    "sampling": "AffineGrid GridSample Resize RoiAlign Upsample",
    "reductions": """
        ArgMax ArgMin CumProd CumSum LogCumSumExp ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
    "products": "Einsum Gemm GRU LSTM MatMul RNN STFT",
    "normalizations": """
        BatchNormalization GroupNormalization Hardmax InstanceNormalization LayerNormalization LogSoftmax
        LpNormalization LRN MeanVarianceNormalization RMSNormalization Softmax""",
    "quantized": """
        ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul QuantizeLinear""",
}
OPERATORS = {name for names in FIELD.values() for name in names.split()}
TYPES = {
    getattr(onnx.TensorProto, name)
    for name in ("FLOAT", "BOOL", *(f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)))
}
LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"
OPENCL_SAMPLE = """
    add_int16 argmax_keepdims_random_select_last_index asin averagepool_3d_default basic_conv_with_padding
    convinteger_with_padding convtranspose_3d cumsum_2d_axis_1 depthtospace_crd_mode_example einsum_batch_matmul
    gather_elements_1 gemm_all_attributes gridsample_reflection_padding group_normalization_example
    logsoftmax_small_log_probability_float32_axis_1 maxpool_2d_uint8 nonmaxsuppression_two_classes qlinearconv
    quantizelinear reduce_l2_keep_dims_random reflect_pad resize_upsample_scales_linear roialign_aligned_true round
    top_k xor_bcast4v2d"""


def is_in_our_field(graph):
    subgraphs = (part.g for each in graph.node for part in each.attribute if part.HasField("g"))
    is_known = all(not each.domain and each.op_type in OPERATORS for each in graph.node)
    return is_known and all(map(is_in_our_field, subgraphs))


def element_type(port):
    is_sequence = port.type.HasField("sequence_type")
    return (port.type.sequence_type.elem_type if is_sequence else port.type).tensor_type.elem_type


def must_pass(case):
    graph = case.model.graph
    has_own_seed = "training_dropout" in case.name and "zero_ratio" not in case.name
    has_our_types = all(element_type(port) in TYPES for port in (*graph.input, *graph.output))
    return has_our_types and not has_own_seed and is_in_our_field(graph)


@pytest.fixture(scope="module")
def cases():
    """ONNX takes ten seconds to make them, so that is not done while tests are collected."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return load_model_tests(kind="node")


def run_onnx_test(suite, name):
    suite(f"{name}_cpu").debug()


@pytest.fixture(scope="module")
def suite(cases):
    return BackendTest(onnx_backend, __name__).tests


def test_node_tests_pass_or_lie_outside_our_field_and_are_refused(cases, suite):
    failures = []
    for case in cases:
        if case.name.startswith("test_bernoulli") and case.name.endswith(
            "_expanded"
        ):  # it expects the draws of NumPy's generator
            continue
        try:
            run_onnx_test(suite, case.name)
        except Exception as error:
            if must_pass(case) or not isinstance(error, ac.UnsupportedError):
                failures.append(f"{case.name}: {error!r}")
    assert not failures, "\n".join(failures)
    assert sum(map(must_pass, cases)) >= 1250


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")  # integer work does
def test_a_sample_of_the_node_tests_passes_on_opencl(cases):
    PLACES[-1].device()  # skips if there is no driver

    class OnOpenCL(onnx_backend.Backend):
        @classmethod
        def prepare(cls, model, device="CPU", **options):
            return super().prepare(model, "opencl")

    suite = BackendTest(OnOpenCL, __name__).tests
    for name in OPENCL_SAMPLE.split():
        run_onnx_test(suite, f"test_{name}")


def test_the_light_models_pass(suite, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))  # where the runner writes their inputs
    for name in LIGHT.split():
        run_onnx_test(suite, f"test_{name}")


def test_a_single_node_runs_in_the_opset_asked_for():
    a, b = np.uint8([200, 3]), np.uint8([100, 4])
    outputs = onnx_backend.run_node(node("Add", "a b", "sum"), [a, b])
    np.testing.assert_array_equal(outputs["sum"], np.uint8([44, 7]), strict=True)
    x = normal(2, 3, 4)
    (old,) = onnx_backend.run_node(node("Softmax", "x"), [x], opset_version=11)
    np.testing.assert_allclose(old.sum((1, 2)), 1, rtol=1e-6)


def test_the_backend_says_what_it_can_run():
    relu = build([node("Relu", "x")], {"x": (2,)})
    assert onnx_backend.is_compatible(relu)
    assert not onnx_backend.is_compatible(build([node("Det", "x")], {"x": (2, 2)}))
    assert not onnx_backend.supports_device("CUDA:99")
    assert onnx_backend.run_model(relu, {"x": [-1, 2]})[0].tolist() == [0, 2]
