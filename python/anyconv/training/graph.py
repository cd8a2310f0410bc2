"""The training graph: a model and its loss, extended with the backward pass and the optimizer's update."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..compiler import Computation, simplify
from ..data.dataset import Normalization
from ..errors import ModelError, some, warn
from ..graph import (
    FLOAT,
    Constant,
    DType,
    Edge,
    Graph,
    Node,
    Origin,
    Parameter,
    Space,
    State,
    Tape,
    as_edge,
    is_trainable,
)
from ..graph.state import held_value
from ..layers.base.layer import Layer
from ..ops.autodiff import backpropagate, zeros_like
from ..ops.operators.casts import converted
from ..ops.primitives.views import PERMUTE
from .accumulation import Accumulator
from .data_parallel.all_reduce import BucketedAllReduce
from .data_parallel.collectives import Shard
from .data_parallel.partitioning import Partitioner
from .loss import TracedLoss
from .optimizer import Optimizer


@dataclass(frozen=True, eq=False)
class TrainingComputation:
    """Its inputs are the model's, the targets, the loss's constants, a seed if there is randomness, and an optimizer's
    coefficients. Its outputs are the loss and the results.
    """

    computation: Computation
    tape: Tape
    gradient_names: Sequence[str] = ()  # of the results, if they are gradients
    trained: Sequence[Parameter] = ()
    lr_scales: Sequence[float] = ()
    state_names: Mapping[State, str] = field(default_factory=dict)  # the model's, which a step must leave finite


class TrainingGraph:
    """A model and its loss. Each `for_...` method finishes it in one way."""

    def __init__(self, loss: TracedLoss, spaces: Sequence[Space], shard: Shard | None) -> None:
        self._trace, self._spaces, self._shard = loss.model, spaces, shard
        self._tape, self._loss, self._divisor = loss.tape.fork(), loss.value, loss.divisor
        self._batched, self._constants = [*loss.model.inputs, *loss.targets], list(loss.constants)
        self._has_gradients = False
        self._weight: Edge | None = None  # the whole batch's divisor, where that is needed

    def read_pixels(self, dtype: DType, normalization: Normalization) -> None:
        """Has the first input arrive as pixels with the channels last. As bytes, they are a quarter of the transfer."""
        tape, image = self._tape, self._batched[0]
        nodes, tape.nodes = tape.nodes, []
        self._batched[0] = pixels = Edge((image.shape[0], *image.shape[2:], image.shape[1]), dtype)
        with tape.active(), tape.within(Origin("input", "Normalize"), "normalize"):
            floats = converted(pixels, FLOAT)
            scale, shift = (np.array(each, FLOAT) for each in normalization)
            result = PERMUTE(floats * scale - shift, order=(0, 3, 1, 2))
        tape.nodes[-1] = tape.writers[image] = replace(tape.writers[result], outputs=(image,))
        tape.nodes += nodes

    def for_evaluation(self) -> TrainingComputation:
        """The results are the model's first output and, if the loss is a mean that has one, its divisor."""
        results = [self._trace.outputs[0], *([] if self._divisor is None else [self._divisor])]
        return self._finish(self._simplify(results), {})

    def for_gradients(self, model: Layer, input_names: Sequence[str], wrt: Sequence[str] | None) -> TrainingComputation:
        parameters = model._parameters()
        tensors = {prefix + name: edge for (prefix, name), edge in self._tape.named.items()}
        known = {**tensors, **dict(zip(input_names, self._trace.inputs, strict=True)), **parameters}
        names = [name for name, each in parameters.items() if is_trainable(each)] if wrt is None else list(wrt)
        for name in names:
            if name not in known or known[name].dtype != FLOAT:
                raise ModelError(
                    f'"{name}" is not a float parameter, input or tensor of {model.layer_type}. '
                    f"Its inputs are {some(input_names)}, and its parameters {some(parameters)}."
                )
            if isinstance(known[name], Constant):  # what is computed from it has been folded away
                raise ModelError(f'"{name}" is a constant of {model.layer_type}, and has no gradient.')
        edges = [known[name] for name in names]
        grads = self._differentiate(edges)
        return self._finish(
            [grads[edge] if edge in grads else zeros_like(edge) for edge in edges], {}, gradient_names=names
        )

    def for_step(self, model: Layer, optimizer: Optimizer) -> TrainingComputation:
        grads = self._trained_gradients(model, optimizer)
        tape, first_update = self._tape, len(self._tape.nodes)
        with tape.active():
            table = optimizer._record(grads, model._parameters())
        tape.nodes = _as_early_as_possible(tape.nodes, first_update)
        updates, facts = _step_facts(tape, model, optimizer, grads)
        for state in (
            facts["state_names"].keys() - updates.keys()
        ):  # or each would keep alive all that its last step wrote
            held_value(state).compact()
        return self._finish([], updates, table, **facts)

    def for_accumulation(self, model: Layer, optimizer: Optimizer, accumulator: Accumulator) -> TrainingComputation:
        """A step that only adds its gradients to the sums. It does update running statistics."""
        assert self._shard is not None
        self._weight = self._divisor
        grads = self._trained_gradients(model, optimizer)
        tape, first_update = self._tape, len(self._tape.nodes)
        with tape.active():
            accumulator.record_addition(grads, self._shard.samples if self._weight is None else self._weight)
        tape.nodes = _as_early_as_possible(tape.nodes, first_update)
        updates, facts = _step_facts(tape, model, optimizer, grads)
        return self._finish([], updates, **facts)

    def _trained_gradients(self, model: Layer, optimizer: Optimizer) -> dict[Parameter, Edge]:
        scales = optimizer._scales(model._parameters())
        if any(is_trainable(edge) and edge not in scales for edge in Graph(self._tape.nodes, [self._loss]).leaves()):
            warn(
                f"The loss has Parameters that {model.layer_type} does not hold, and these are not trained. Make them "
                "part of the model, or freeze them."
            )
        candidates = [parameter for parameter, scale in scales.items() if scale and is_trainable(parameter)]
        found = self._differentiate(candidates)
        grads = {parameter: found[parameter] for parameter in candidates if parameter in found}
        if not grads:
            raise ModelError(
                f"{model.layer_type} has nothing to train: no parameter that is not frozen affects the loss."
            )
        if self._shard is not None and self._shard.is_distributed:
            grads = self._all_reduced(self._shard, grads, {state: name for name, state in model._states().items()})
        return grads

    def _all_reduced(
        self, shard: Shard, grads: Mapping[Parameter, Edge], names: Mapping[State, str]
    ) -> dict[Parameter, Edge]:
        """The loss and the running statistics travel with the gradients, so that all ranks have the same bits."""
        tape, first = self._tape, len(self._tape.nodes)
        names = {**{state: f"the loss's statistic {index}" for index, state in enumerate(tape.updates)}, **names}
        by_first_use = dict.fromkeys(edge for node in tape.nodes for edge in node.inputs if isinstance(edge, Parameter))
        edges = {names[each]: grads[each] for each in reversed({**by_first_use, **grads}) if each in grads}
        with tape.active():
            edges |= {names[state]: value * shard.share for state, value in tape.updates.items()}
            started = BucketedAllReduce(shard, {**edges, "the loss": self._loss * shard.share})
            tape.nodes = _as_early_as_possible(tape.nodes, first)
            sums = started.finish()
        self._loss, tape.updates = sums["the loss"], {state: sums[names[state]] for state in tape.updates}
        return {parameter: sums[names[parameter]] for parameter in grads}

    def _simplify(self, kept: Sequence[Edge]) -> list[Edge]:
        """Leaves on the tape what this rank must compute for the loss and for `kept`. Returns its edges for those."""
        tape = self._tape
        tape.nodes = list(simplify(self._graph(kept)).nodes)
        shard = self._shard
        if shard is None or len(shard.rows) == shard.samples:
            return list(kept)
        partitioner, nodes, tape.nodes = Partitioner(shard), tape.nodes, []
        with tape.active():
            self._batched = [partitioner.add_input(edge) for edge in self._batched]
            partitioner.add(nodes)
            self._loss = partitioner.get(self._loss, None)
            self._weight = None if self._weight is None else partitioner.get(self._weight, None)
            tape.updates = {state: partitioner.get(edge, None) for state, edge in tape.updates.items()}
            tape.checks = [(partitioner.own(edge), check) for edge, check in tape.checks]
            return [edge if isinstance(edge, Parameter) else partitioner.own(edge, by_sample=True) for edge in kept]

    def _graph(self, kept: Sequence[Edge]) -> Graph:
        tape, weight = self._tape, [] if self._weight is None else [self._weight]
        return Graph(
            tape.nodes, [self._loss, *weight, *kept, *tape.updates.values(), *(edge for edge, _ in tape.checks)]
        )

    def _differentiate(self, wrt: Sequence[Edge]) -> dict[Edge, Edge]:
        self._has_gradients = True
        graph = self._graph(self._simplify(wrt))
        with self._tape.active():
            return backpropagate(
                graph, {self._loss: as_edge(np.full(self._loss.shape, self._shard.share if self._shard else 1.0))}, wrt
            )

    def _finish(
        self, results: Sequence[Edge], updates: Mapping[State, Edge], *more: Edge, **facts: Any
    ) -> TrainingComputation:
        tape = self._tape
        inputs = [*self._batched, *self._constants, *([] if tape.seed is None else [tape.seed]), *more]
        outputs = [self._loss, *results]
        computation = Computation(
            tape.nodes, inputs, outputs, updates, self._spaces, checks=tape.checks, has_gradients=self._has_gradients
        )
        return TrainingComputation(computation, tape, **facts)


def accumulated_update(model: Layer, optimizer: Optimizer, accumulator: Accumulator) -> TrainingComputation:
    """The optimizer's step on the accumulated gradients. It has no loss of its own, and gives 0."""
    with Tape().active() as tape:
        grads = accumulator.record_gradients()
        table = optimizer._record(grads, model._parameters())
    updates, facts = _step_facts(tape, model, optimizer, grads)
    return TrainingComputation(Computation(tape.nodes, [table], [as_edge(0.0)], updates), tape, **facts)


def _step_facts(
    tape: Tape, model: Layer, optimizer: Optimizer, trained: Collection[Parameter]
) -> tuple[dict[State, Edge], dict[str, Any]]:
    """The updates, with the model's first; and the fields of a TrainingComputation."""
    names, scales = {state: name for name, state in model._states().items()}, optimizer._scales(model._parameters())
    updates = dict(sorted(tape.updates.items(), key=lambda update: update[0] not in names))
    return updates, {"trained": list(trained), "lr_scales": [scales[each] for each in trained], "state_names": names}


def _as_early_as_possible(nodes: Sequence[Node], first: int) -> list[Node]:
    """Moves each of `nodes[first:]` to just after its last input, so that a gradient is used while it is in cache."""
    ready = {edge: index for index, node in enumerate(nodes[:first]) for edge in node.outputs}
    order = {node: index for index, node in enumerate(nodes[:first])}
    for node in nodes[first:]:
        order[node] = max((ready.get(edge, -1) for edge in node.inputs), default=-1)
        ready.update(dict.fromkeys(node.outputs, order[node]))
    return sorted(nodes, key=order.__getitem__)
