"""Operator fusion: merges element-wise functions and reductions into MAP nodes, each one pass over memory."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ...graph import BOOL, FLOAT, INT, Edge, Graph, Node, Primitive, Shape
from ...ops.primitives import MAP, Instruction, Program, Result
from ...ops.primitives.program import MAX_INSTRUCTIONS, MAX_OPERANDS
from ...ops.primitives.reduction import MAX, SUM
from ...ops.primitives.scalar import CAST, REMAINDER, Function, single_value
from ...ops.primitives.scan import LOOP_END, LOOP_START
from ...ops.primitives.views import PERMUTE, RESHAPE
from .epilogues import GEMMS

_REDUCTIONS: dict[Primitive, Literal["sum", "max"]] = {SUM: "sum", MAX: "max"}


@dataclass(eq=False)
class _Group:
    """It grows backwards from its last node, and runs in that node's place."""

    position: int
    shape: Shape
    axes: tuple[int, ...]
    nodes: list[Node] = field(default_factory=list)
    inputs: set[Edge] = field(default_factory=set)
    outputs: list[Edge] = field(default_factory=list)

    def has_room(self, node: Node) -> bool:
        inputs = (self.inputs - {node.output}) | set(node.inputs)
        operands = sum(_immediate(edge) is None for edge in inputs) + len(self.outputs) + 1
        return operands <= MAX_OPERANDS and len(inputs) + len(self.nodes) + 3 <= MAX_INSTRUCTIONS


def _immediate(edge: Edge) -> float | None:
    return single_value(edge) if edge.dtype in (FLOAT, BOOL) else None


def _is_fusable(node: Node) -> bool:
    """A Program computes in float32, which would round large integers."""
    if node.op is CAST:
        return node.output.dtype in (FLOAT, BOOL) and node.inputs[0].dtype in (FLOAT, BOOL, INT)
    is_scalar_work = isinstance(node.op, Function) or (node.op in _REDUCTIONS and node.output.dtype == FLOAT)
    return is_scalar_work and node.op is not REMAINDER and all(edge.dtype in (FLOAT, BOOL) for edge in node.inputs)


def fuse(graph: Graph, static: Container[Edge]) -> Graph:
    """Goes through the nodes from the last. Each joins the group of its first reader, or a reduction its neighbour's.

    A node may join only if all its readers outside the group run after the group, so no cycle can arise. Its value
    then becomes one more output of the group. Nothing is computed twice. In a loop's body, where each
    step is small and is paid for many times, a node with no such group joins its neighbour's too.
    """
    groups: dict[Node, _Group] = {}
    positions: dict[Node, int] = {}
    last_reduction: _Group | None = None
    in_loop: list[_Group] | None = None
    after_gemms = _after_gemms(graph)
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        positions[node] = position
        in_loop = [] if node.op is LOOP_END else None if node.op is LOOP_START else in_loop
        if not _is_fusable(node):
            continue
        readers, reduces = graph.next(node.output), node.op in _REDUCTIONS
        shape, axes = (node.inputs[0].shape, node.attrs["axes"]) if reduces else (node.output.shape, ())
        first_reader = min(readers, key=positions.__getitem__, default=None)
        if not reduces:
            group = groups.get(first_reader) if first_reader else None
            if group and node in after_gemms and (group.axes or _leaves(graph, node, group, groups)):
                group = None
            elif group is None and in_loop and first_reader and positions[first_reader] > in_loop[-1].position:
                group = None if node in after_gemms else in_loop[-1]
        elif last_reduction and (first_reader is None or positions[first_reader] > last_reduction.position):
            is_sibling = last_reduction.axes == axes and last_reduction.nodes[0].origin == node.origin
            group = last_reduction if is_sibling else None
        else:
            group = None
        if group is None or not _may_join(node, shape, group, static):
            group = _Group(position, shape, axes)
        if reduces:
            last_reduction = group
        elif in_loop is not None:
            in_loop.append(group)
        if _leaves(graph, node, group, groups):
            group.outputs.append(node.output)
        group.inputs = (group.inputs - {node.output}) | set(node.inputs)
        group.nodes.append(node)
        groups[node], positions[node] = group, group.position

    last_nodes = (node for node in graph.nodes if node not in groups or groups[node].nodes[0] is node)
    return Graph([_as_map(groups[node]) if node in groups else node for node in last_nodes], graph.outputs)


def _leaves(graph: Graph, node: Node, group: _Group, groups: Mapping[Node, _Group]) -> bool:
    """Whether the node's value is needed outside the group."""
    return graph.is_output(node.output) or any(groups.get(reader) is not group for reader in graph.next(node.output))


def _after_gemms(graph: Graph) -> set[Node]:
    """The functions that could be a GEMM's epilogue, perhaps behind a view.

    That costs no pass at all, so they stay out of groups that cannot be one: those that reduce, or store two values.
    """
    positions = {node: position for position, node in enumerate(graph.nodes)}
    found: set[Node] = set()
    for gemm in (node for node in graph.nodes if node.op in GEMMS):
        view = graph.only_reader(gemm.output)
        result = view.output if view and view.op in (RESHAPE, PERMUTE) else gemm.output
        pending, functions = set(graph.next(result)), list[Node]()
        while pending and len(functions) < MAX_INSTRUCTIONS:
            node = min(pending, key=positions.__getitem__)
            if not isinstance(node.op, Function) or node.output.shape != result.shape:
                break
            functions.append(node)
            pending.remove(node)
            if not pending:  # so an epilogue could end here: no earlier value is read again
                is_known = node in found
                found.update(functions)
                if is_known:
                    break
                functions = []
            pending.update(graph.next(node.output))
    return found


def _may_join(node: Node, shape: Shape, group: _Group, static: Container[Edge]) -> bool:
    last = group.nodes[0]
    return (
        shape == group.shape
        and node.origin.pin == last.origin.pin
        and (node.output in static) == (last.output in static)
        and group.has_room(node)
    )


def _as_map(group: _Group) -> Node:
    nodes = group.nodes[::-1]
    instructions: list[Instruction] = []
    inputs: list[Edge] = []
    values: dict[Edge, int] = {}
    results: dict[Edge, Result] = {}

    def append(op: str, args: tuple[int, ...] = (), immediate: float = 0) -> int:
        instructions.append(Instruction(op, args, immediate))
        return len(instructions) - 1

    def value(edge: Edge) -> int:
        if edge not in values:
            constant = _immediate(edge)
            if constant is None:
                inputs.append(edge)
            values[edge] = (
                append("input", (), len(inputs) - 1) if constant is None else append("constant", (), constant)
            )
        return values[edge]

    for node in nodes:
        args = tuple(value(edge) for edge in node.inputs)
        if node.op in _REDUCTIONS:
            results[node.output] = Result(args[0], _REDUCTIONS[node.op])
            continue
        if node.op is not CAST:
            values[node.output] = append(node.op.name, args)
        elif node.output.dtype == BOOL:
            values[node.output] = append("where", (args[0], append("constant", (), 1), append("constant", (), 0)))
        else:
            values[node.output] = args[0]
        results[node.output] = Result(values[node.output])

    outputs = tuple(group.outputs)
    program = Program(tuple(instructions), tuple(results[edge] for edge in outputs), group.axes)
    attrs = {"program": program, "shape": group.shape, "dtypes": tuple(edge.dtype for edge in outputs)}
    parts = tuple(dict.fromkeys(part for node in nodes for part in node.parts))
    return Node(MAP, tuple(inputs), outputs, attrs, nodes[0].origin, parts)
