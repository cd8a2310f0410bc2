"""Epilogue fusion: the bias and the element-wise work that a kernel applies to its results before it stores them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....graph import Edge, Node
from ... import Builder, Layout, Surroundings, View
from ...storage_types import FLOAT32, StorageType, is_reduced
from ..ops.expression import declare, print_program
from ..ops.loops import vector_width
from ..runtime.limits import Limits
from ..runtime.source import Defines, integers


class EpilogueCode(NamedTuple):
    """What epilogue.cl needs."""

    reads: list[View]
    defines: Defines
    record: bytes
    vector: int  # the widest that its operands allow


def _variation(operand: Edge, output: Edge) -> tuple[bool, bool] | None:
    """Whether an operand varies along the output's rows, and its columns. None if it does along only some row axes.

    The columns are the channels of an image, or the last axis of a batch of matrices.
    """
    column_axis = 1 if output.ndim == 4 else 2
    shape = [1] * (output.ndim - operand.ndim) + list(operand.shape)
    by_column = shape.pop(column_axis) > 1
    if math.prod(shape) == 1:
        return False, by_column
    whole = operand.ndim == output.ndim and math.prod(shape) * output.shape[column_axis] == math.prod(output.shape)
    return (True, by_column) if whole else None


def is_printable(node: Node, result: Edge) -> bool:
    """Whether a kernel can address all operands of a MAP by the row and the column of a result."""
    return all(_variation(edge, result) for edge in node.inputs)


@dataclass(frozen=True)
class Epilogue:
    result: Edge  # the claimed node's output
    bias: Edge | None = None
    node: Node | None = None  # a MAP that reads the result

    @classmethod
    def after(cls, node: Node, surroundings: Surroundings, bias: Edge | None = None) -> Epilogue:
        follower = surroundings.epilogue(node)
        return cls(node.output, bias, follower if follower and is_printable(follower, node.output) else None)

    @property
    def output(self) -> Edge:
        return self.node.output if self.node else self.result

    def seconds(self, limits: Limits) -> float:
        """For reading its operands."""
        operands = [edge for edge in self.node.inputs if edge is not self.result] if self.node else []
        return sum(4 * math.prod(edge.shape) for edge in operands) / limits.bandwidth

    def read(self, builder: Builder) -> EpilogueCode:
        printer = Printer(builder, FLOAT32)
        return printer.code(EPILOGUE=printer.epilogue(self), TERMS="")


class Printer:
    """Prints the statements of one kernel, and gathers the tensors and the constants that they read."""

    def __init__(self, builder: Builder, operands: StorageType) -> None:
        """`operands` is the type of the kernel's main input."""
        self._builder, self._quick = builder, is_reduced(operands)
        self._loads: dict[Edge, str] = {}  # one for each edge, so that the compiler reads it once
        self._reads: list[View] = []
        self._row_strides: list[int] = []
        self._aligned: list[int] = []
        self._constants = b""

    def _load(self, edge: Edge, by_row: bool, by_column: bool) -> str:
        if edge not in self._loads:
            self._loads[edge] = self._new_load(edge, by_row, by_column)
        return self._loads[edge]

    def _new_load(self, edge: Edge, by_row: bool, by_column: bool) -> str:
        image = by_row and edge.ndim == 4
        view = self._builder.read(edge, Layout.IMAGE if image else Layout.DENSE)
        row = f"ROW_OF({len(self._reads)})" if by_row else f"START(tensor{len(self._reads)})"
        self._reads.append(view)
        self._row_strides.append(view.pixel_stride if image else view.shape[-1] if by_row else 0)
        if not by_column:
            return f"SPLAT({view.type.opencl}, {row})"
        self._aligned += view.offset, self._row_strides[-1]
        return f"LOAD({view.type.opencl}, {row} + column)"

    def program(self, node: Node, result: Edge, targets: Sequence[str]) -> str:
        """A MAP that finds `result` in `value`, and assigns its own results to the targets."""
        program = node.attrs["program"]
        inputs = ["value" if e is result else self._load(e, *(_variation(e, result) or ())) for e in node.inputs]
        expression = print_program(program.instructions, inputs, self._quick, len(self._constants) // 4)
        self._constants += expression.constants
        stores = (f"{target} = v{each.instruction};" for target, each in zip(targets, program.results, strict=True))
        return f"{{ {' '.join([*expression.statements, *stores])} }}"

    def epilogue(self, epilogue: Epilogue) -> str:
        bias = f"value += {self._load(epilogue.bias, False, True)}; " if epilogue.bias is not None else ""
        return bias + (self.program(epilogue.node, epilogue.result, ["value"]) if epilogue.node else "")

    def code(self, **statements: str) -> EpilogueCode:
        constants = self._constants or bytes(4)  # C has no empty arrays
        defines: Defines = {
            "EPILOGUE_INPUTS": declare("INPUT", [view.type for view in self._reads]),
            "EPILOGUE_OPERANDS": len(self._reads) or 1,
            "CONSTANTS": len(constants) // 4,
            **statements,
        }
        record = integers(self._row_strides or [0]) + constants
        return EpilogueCode(self._reads, defines, record, vector_width(*self._aligned, widest=8))
