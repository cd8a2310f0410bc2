"""ONNX models, damaged in their structure or in their bytes: loaded and run, and at times trained, cut or saved.

The limits on memory are lowered, so that cases at them are quick, and so that whatever escapes them meets the cap.
"""

import math
from contextlib import suppress
from unittest.mock import patch

import numpy as np

import anyconv as ac
from anyconv.graph import HOST, limits
from anyconv.onnx.importer import control_flow
from anyconv.ops.primitives.views import VIEWS
from anyconv.runner import Runner
from fuzz.mutators import mutate_bytes, pick
from fuzz.onnx_mutations import mutant

SLICE = 200

_LIMITS = {"MAX_NODES": 3000, "MAX_TABLE": 2**20, "MAX_CONSTANT_BYTES": 2**24, "MAX_FOLDED_BYTES": 2**26}
_MEMORY = {"capacity": 2**27, "largest_block": 2**27}
_MOST_WORK = 10**9  # a valid model may ask for any amount of arithmetic; beyond this it is only planned
_MOST_ITERATIONS = 300  # a valid loop may never end


def _few_iterations(count, iterations=control_flow._iterations):
    for index in iterations(count):
        if index == _MOST_ITERATIONS:
            raise ac.ModelError("The loop is too long for a fuzzer.")
        yield index


def _loss(outputs, _):
    return sum(each.mean() for each in (outputs if isinstance(outputs, tuple) else [outputs]))


def _work(node):
    if node.op in VIEWS:
        return 0
    return node.op.flops(node) if node.op.flops else sum(math.prod(edge.shape) for edge in node.inputs)


def _use(rng, path, inputs):
    model = ac.load(path)
    session = ac.Session(model, pick(rng, ["cpu", "cpu", "cpu", ac.TinyCNNDevice()]), threads=1)
    arrays = [inputs.get(name, np.zeros(1)) for name in session.input_names]
    if rng.random() < 0.1:
        arrays = [np.concatenate([x] * 3) if x.shape[:1] == (1,) else x for x in arrays]
    session.explain(*arrays)
    runner = Runner(model)
    trace = runner.trace(runner.structure.signature.match(arrays)[1])
    if sum(map(_work, trace.tape.nodes)) > _MOST_WORK:
        return
    session.run(*arrays)
    shapes, saved = [x.shape for x in arrays], path.with_name("saved.onnx")
    floats = [name for name, x in zip(session.input_names, arrays, strict=True) if x.dtype.kind == "f"]
    uses = [
        lambda: session.gradients(tuple(arrays), loss=_loss, wrt=[*floats, *model.state_dict()]),
        lambda: session.train_step(tuple(arrays), None, loss=_loss, optimizer=ac.optim.Adam()),
        lambda: (str(session.explain(*arrays)), str(model.summary(*shapes)), repr(model)),
        lambda: ac.Session(model.cut(session.output_names[:1])).run(*arrays),
        lambda: (ac.save(model, saved), ac.Session(saved).run(*arrays)),
        lambda: ac.save(ac.Sequential(model), saved, input_shapes=shapes),
        lambda: (ac.save(model, saved, dtype="float16"), ac.Session(saved).run(*arrays)),
        lambda: ac.ort.InferenceSession(path).run(None, dict(zip(session.input_names, arrays, strict=True))),
    ]
    for use in uses:
        if rng.random() < 0.25:
            with suppress(ac.Error):
                use()


def case(rng, folder):
    model, inputs = mutant(rng, folder)
    contents, path = model.SerializeToString(), folder / "model.onnx"
    path.write_bytes(mutate_bytes(rng, contents, 200) if rng.random() < 0.08 else contents)
    loops = patch.object(control_flow, "_iterations", _few_iterations)
    with patch.multiple(limits, **_LIMITS), patch.multiple(HOST, **_MEMORY), loops:
        try:
            _use(rng, path, inputs)
        except ac.DeviceError as error:
            assert "cannot allocate" not in str(error), "something escaped the limits"
            raise
