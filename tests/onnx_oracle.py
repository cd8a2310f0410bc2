"""Small ONNX models made for a test, and ONNX Runtime as the judge of what they compute."""

import numpy as np
import onnxruntime

import anyconv as ac
import onnx
from onnx import helper, numpy_helper


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def node(op, inputs, outputs="y", **attrs):
    """Names are separated by spaces; a dash is one that is left out."""
    reads, writes = ([name.strip("-") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op, reads, writes, **attrs)


def build(nodes, inputs, outputs="y", stored=None, opset=17, dtype=onnx.TensorProto.FLOAT):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def graph(nodes, outputs, inputs=()):
    return helper.make_graph(nodes, "subgraph", inputs, [onnx.ValueInfoProto(name=name) for name in outputs.split()])


def choice(condition, first, second, output="y", **attrs):
    branches = [graph(nodes, nodes[-1].output[0]) for nodes in (first, second)]
    return node("If", condition, output, then_branch=branches[0], else_branch=branches[1], **attrs)


def runtime(model):
    """A function that runs the model in ONNX Runtime, and returns as `Session.run` does."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(*arrays):
        results = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})
        return results[0] if len(results) == 1 else tuple(results)

    return run


def one_by_one(run, batch):
    results = [run(sample[None]) for sample in batch]
    if isinstance(results[0], tuple):
        return tuple(np.concatenate(parts) for parts in zip(*results, strict=True))
    return np.concatenate(results)


def assert_close(found, expected, tolerance=1e-5):
    """Same shapes and types, and values within `tolerance` of the largest expected one."""
    pairs = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
    for ours, theirs in pairs:
        bound = tolerance * float(np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, strict=True)


def saved(model, folder, **options):
    """The path of the model's export, which ONNX's checker has passed."""
    path = folder / "saved.onnx"
    ac.save(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    return path


def typed(model, **types):
    """The model with other element types for some inputs and outputs."""
    for port in (*model.graph.input, *model.graph.output):
        if port.name in types:
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(types[port.name]))
    return model


def shaped(model, **shapes):
    """The model with shapes for its outputs, which ONNX's checker asks for."""
    for port in model.graph.output:
        port.CopyFrom(helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, shapes[port.name]))
    return model
