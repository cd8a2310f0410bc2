"""`ac.quantize`: the steps of post-training quantization, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..compiler import Placement
from ..errors import ModelError, ShapeError, warn
from ..graph import Spec
from ..graph.deferred import Deferred
from ..layers.base.layer import Layer
from ..layers.base.tracing import Trace
from ..loading import as_layer
from ..onnx import OnnxModel
from ..onnx.network import Network
from ..ops.primitives import CONV, CONV_INPUT_GRAD, MATMUL
from ..ops.primitives.scan import SCAN
from ..runner import Runner, checked_settings
from ..training.provenance import carried_metadata
from .activations import saturation
from .bias_correction import correct_biases
from .equalization import channel_groups, equalize
from .folding import Folded, fold
from .gradients import Objective, find_objective
from .layout import Layout, lay_out
from .model import QuantizedModel, as_model
from .probe import Sample
from .qdq import with_matmuls, with_qdq
from .ranges import choose_grids
from .report import Report, compare
from .samples import in_batches, read_samples, require_one_scale, require_variety
from .scheme import Scheme
from .sensitivity import leave_in_float, measure_errors
from .statistics import gather

_SENSITIVITY_SAMPLES = 32  # enough to rank the errors
_LARGE_ERROR = 0.3


def quantize(model: Any, calibration: Any, *, threads: int | None = None) -> QuantizedModel:
    """A new Layer in int8, which runs, trains, and saves as QDQ ONNX. Its `report` tells what that has cost.

    `model` is a Layer, or whatever `ac.load` takes. `calibration` holds typical inputs: arrays, an `ac.data` set, or an
    iterable of batches. About a hundred samples are enough, and of more than 128 that many are chosen at random.
    """
    settings = checked_settings(threads, "fp32", "quantize")
    layer = as_layer(model)
    singles = read_samples(calibration, layer._signature)
    samples = in_batches(singles, layer._signature)
    network, trace = _traced(layer, samples)
    require_variety(singles)
    require_one_scale(singles)
    placement = Runner(layer, settings=settings).placement

    tensors = {name: edge for (_, name), edge in trace.tape.named.items() if not isinstance(edge, Deferred)}
    folded = fold(network, tensors, placement)
    if not folded.linears:
        raise ModelError(f"{layer.layer_type} has no convolution or linear layer to quantize.")
    widest = lay_out(folded)
    objective = find_objective(folded, widest, placement, samples[:_SENSITIVITY_SAMPLES])
    work = _work(trace)
    scheme, layout = _calibrate(folded, widest, objective, work, placement, samples)
    quantized = correct_biases(with_qdq(scheme, layout), scheme, layout, placement, samples)

    outputs = [port.name for port in network.outputs if port.name in folded.activations]
    if len(outputs) < len(network.outputs):  # labels or selected boxes have no distance, so their sources stand in
        outputs = list(dict.fromkeys([*outputs, *objective.variances]))
    errors, agreement = compare(folded.network, quantized, outputs, placement, samples)
    report = Report(len(singles), errors, agreement, *_coverage(folded, layout, work))
    if (worst := max(errors.values())) > _LARGE_ERROR:
        warn(f"Quantization moved an output by {worst:.0%} of its standard deviation. Check the accuracy, or train it.")
    return QuantizedModel(with_matmuls(quantized, folded), folded.origins, carried_metadata(layer), report)


def _traced(layer: Layer, samples: Sequence[Sample]) -> tuple[Network, Trace]:
    """The model's network, and its trace for a sample. The model must take the shapes of all."""
    specs = list(dict.fromkeys(layer._signature.match(sample)[1] for sample in samples))
    try:
        for each in specs:
            layer._traces.get(layer, each, training=False)
    except ShapeError as error:
        how = "Its arrays, also those in a list, are batches, which are run a sample at a time."
        raise ShapeError(f"The calibration data does not fit the model. {how} {error}") from None
    model = layer if isinstance(layer, OnnxModel) else as_model(_recorded(layer, specs))
    if any(
        call.op.startswith(("Dequantize", "FakeQuantize", "QLinear", "DynamicQuantize"))
        for call in model._network.calls
    ):
        raise ModelError(f"{layer.layer_type} is quantized already. Give the float model that it was made from.")
    return model._network, model._traces.get(model, model._signature.match(samples[0])[1], training=False)


def _recorded(layer: Layer, specs: Sequence[tuple[Spec, ...]]) -> Network:
    """With as many dynamic axes as the model allows: the batch and an image's sides, only the batch, or none."""
    from ..onnx.exporter.export import network_of

    by_input = zip(*([spec.shape for spec in each] for each in specs), strict=True)
    fixed = [
        [sizes[0] if len(set(sizes)) == 1 else f"size_{index}_{axis}" for axis, sizes in enumerate(zip(*shapes))]  # noqa: B905
        for index, shapes in enumerate(by_input)
    ]
    batched = [["batch", *shape[1:]] for shape in fixed]
    images = [[*shape[:2], "height", "width"] if len(shape) == 4 else shape for shape in batched]
    for shapes in [images, batched] if len(batched) == 1 and images != batched else [batched]:
        with suppress(ValueError, AssertionError, RuntimeError):  # as a model's own check of a size may raise
            return network_of(layer, shapes)
    return network_of(layer, fixed)


def _work(trace: Trace) -> Counter[str]:
    """The floating-point operations of the convolutions and matmuls, by the name of their call."""
    work: Counter[str] = Counter()
    for node in trace.tape.nodes:
        if node.op in (CONV, CONV_INPUT_GRAD, MATMUL, SCAN):
            work[node.origin.layer] += node.flops
    return +work


def _calibrate(
    folded: Folded,
    layout: Layout,
    objective: Objective,
    work: Counter[str],
    placement: Placement,
    samples: Sequence[Sample],
) -> tuple[Scheme, Layout]:
    groups = channel_groups(layout, folded)
    axes = {name: axis for group in groups for name, axis in group.items()}
    clippable = layout.writers.keys() - objective.variances.keys()
    limits = {name: interval for name, interval in saturation(folded).items() if name in clippable}

    statistics = gather(objective, layout, axes, limits, placement, samples)
    factors = equalize(groups, statistics)
    grids = choose_grids(objective.network, statistics, axes, factors, placement, samples)
    scheme = Scheme(folded, factors, {name: grids[root] for name, root in layout.roots.items()})
    errors = measure_errors(objective, scheme, layout, axes, limits, placement, samples[:_SENSITIVITY_SAMPLES])

    weights = sum(linear.weight.size for linear in folded.linears.values())
    shares = {
        key: max(work[linear.call.name] / work.total(), linear.weight.size / weights)
        for key, linear in folded.linears.items()
    }
    return scheme, leave_in_float(layout, errors, shares)


def _coverage(folded: Folded, layout: Layout, work: Counter[str]) -> tuple[float, Mapping[str, str]]:
    """A Report's `int8_share` and `float_layers`."""
    in_int8 = {operation.call.name for operation in layout.linears.values()}
    possible = {linear.call.name for linear in folded.linears.values()}
    reasons = {
        call.name: "too sensitive" if call.name in possible else "no int8 form"
        for call in folded.network.calls
        if call.name in work and call.name not in in_int8 and call.outputs[0] in folded.activations
    }
    integer = sum(work[name] for name in in_int8)
    return integer / (integer + sum(work[name] for name in reasons)), reasons
