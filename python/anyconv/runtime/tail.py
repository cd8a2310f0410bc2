"""Runs the tail: the part of a model whose shapes or control flow depend on the data, at the end of each run."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..graph import HOST, Array, Constant, Edge, Node, State, Tape, Value
from ..graph.deferred import TAIL, Deferred
from ..graph.sequence import TensorSequence
from ..ops.primitives.views import permute
from ..system.forking import collector_paused
from ..system.lru_cache import LRUCache
from .reports import Row

_KERNELS_KEPT = 64
_PLANS_KEPT = 16  # of each region

Plan = TypeVar("Plan")  # which has the Tail, and so is defined later
Compiled = TypeVar("Compiled")


class Runtime(NamedTuple):
    """What a tail's function needs in order to plan and run its regions, such as the body of a Loop."""

    plan: Callable[[Any], Any]  # a Computation, on the session's devices
    run: Callable[[Any, Sequence[Array]], list[Array]]  # with the weights that the whole run sees
    caches: WeakKeyDictionary[object, LRUCache[Hashable, Any]]

    def cached(self, region: object, key: Any, make: Callable[[Runtime, Any], Compiled]) -> Compiled:
        cache = self.caches.get(region) or self.caches.setdefault(region, LRUCache(_PLANS_KEPT))
        compiled: Compiled | None = cache.find(key)
        if compiled is None:
            with collector_paused():
                compiled = cache.put(key, make(self, key))
        return compiled


def tail_nodes(nodes: Sequence[Node], outputs: Sequence[Edge]) -> list[Node]:
    """The TAIL nodes that give some of these outputs."""
    deferred = {edge for edge in outputs if isinstance(edge, Deferred)}
    return [node for node in nodes if node.op is TAIL and not deferred.isdisjoint(node.outputs)] if deferred else []


def planned_outputs(nodes: Sequence[Node], outputs: Sequence[Edge]) -> list[Edge]:
    """What a plan's steps compute: the outputs that have shapes, and then the tail's inputs, less its weights."""
    read = (edge for node in tail_nodes(nodes, outputs) for edge in node.inputs if not isinstance(edge, State))
    return [*(edge for edge in outputs if not isinstance(edge, Deferred)), *read]


def _owned(result: Array | TensorSequence) -> Any:
    """A result may be a view of a constant, so it is copied. A sequence becomes a list."""
    if isinstance(result, TensorSequence):
        return [_owned(item.array) for item in result.items if isinstance(item, Constant)]
    return np.array(result, order="C")


class Tail(Generic[Plan]):
    """Its operands are Constants, so constant folding computes it in NumPy.

    A primitive with no NumPy form, such as a pooling, takes a host kernel from `plan_alone`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Edge],
        plan_alone: Callable[..., Plan],
        plan_region: Callable[[Any], Plan],
    ) -> None:
        self._nodes, self._outputs, self._plan_alone, self._plan_region = nodes, outputs, plan_alone, plan_region
        self._kernels: LRUCache[Hashable, Plan] = LRUCache(_KERNELS_KEPT)
        self._regions: WeakKeyDictionary[object, LRUCache[Hashable, Any]] = WeakKeyDictionary()
        self.states = [edge for node in nodes for edge in node.inputs if isinstance(edge, State)]
        self.rows = [Row(node.origin.layer, node.op.name, HOST.name, None, "numpy", node.parts) for node in nodes]

    def finish(
        self, planned: Sequence[Array], values: Sequence[Value], run: Callable[..., tuple[list[Array], object]]
    ) -> tuple[list[Array], list[float]]:
        """All outputs, given the arrays of `planned_outputs` and the values of `states`; and each row's seconds."""
        arrays, weights, seconds = iter(planned), dict(zip(self.states, values, strict=True)), []
        ready = [None if isinstance(edge, Deferred) else next(arrays) for edge in self._outputs]
        runtime = Runtime(self._plan_region, lambda plan, inputs: run(plan, inputs, weights=weights)[0], self._regions)
        found: dict[Edge, Array] = {}
        # A loop may apply any number of primitives.
        with Tape(compute=partial(self._compute, runtime), applied=-math.inf).active(), np.errstate(all="ignore"):
            for node in self._nodes:
                start = time.perf_counter()
                given = [weights[edge].array if isinstance(edge, State) else next(arrays) for edge in node.inputs]
                found.update(zip(node.outputs, node.attrs["function"](runtime, *given), strict=True))
                seconds.append(time.perf_counter() - start)
        pairs = zip(self._outputs, ready, strict=True)
        return [_owned(found[edge]) if array is None else array for edge, array in pairs], seconds

    def _compute(self, runtime: Runtime, node: Node) -> tuple[Edge, ...]:
        """An operand that is a transposed view, as most weights of a Gemm are, is read where it lies."""
        views = [edge.array for edge in node.inputs if isinstance(edge, Constant)]
        orders = [tuple(sorted(range(view.ndim), key=lambda axis: -view.strides[axis])) for view in views]
        arrays = [view.transpose(order) for view, order in zip(views, orders, strict=True)]
        attrs = [value if isinstance(value, Hashable) else repr(value) for value in node.attrs.values()]
        key = (node.op, *attrs, *orders, *((array.shape, array.dtype) for array in arrays))
        plan = self._kernels.get(key, partial(self._plan, node, arrays, orders))
        return tuple(map(Constant, runtime.run(plan, arrays)))

    def _plan(self, node: Node, arrays: Sequence[Array], orders: Sequence[tuple[int, ...]]) -> Plan:
        inputs = [Edge(array.shape, array.dtype) for array in arrays]
        with Tape(origin=node.origin).active() as tape:
            node.inputs = tuple(map(permute, inputs, (np.argsort(order).tolist() for order in orders)))
            return self._plan_alone([*tape.nodes, node], inputs, node.outputs)
