"""Partitions a tail into stages: runs of layers that are worth a plan of their own, such as a detector's mask head.

Between the stages lie the calls that are interpreted. They are cheap, and their shapes change from run to run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from ..network import Call
from .subgraphs import BODIES

_LAYERS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "QLinearConv", "RNN"}
)
# No operand's values decide a shape, as those after the first may in other operators.
_ON_VALUES = _LAYERS | {"Add", "Concat", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum", "Where"}
# The first operand's do too.
_ON_SIZES = frozenset({"ConstantOfShape", "NonZero", "Range", "Unique"})


def _levels(calls: Sequence[Call], fixed: Container[str]) -> list[int]:
    """Odd levels are stages. A call is on the lowest that its operands and its kind allow."""
    levels: list[int] = []
    of: dict[str, int] = defaultdict(int)
    sizes: dict[str, int] = {}  # the levels of the tensors that follow from shapes, which a stage's own trace folds
    for call in calls:
        operands = [name for name in call.inputs if name and name not in fixed]
        level = max((of[name] for name in operands), default=0)
        unknown = {name for name in operands if sizes.get(name) != level}
        settings = call.inputs if call.op in _ON_SIZES else () if call.op in _ON_VALUES else call.inputs[1:]
        if call.op in _LAYERS:
            level |= 1
        elif call.op in BODIES or not unknown.isdisjoint(settings):
            level += level % 2
        elif unknown.isdisjoint(call.value_inputs):
            sizes.update(dict.fromkeys(call.outputs, level))
        of.update(dict.fromkeys(call.outputs, level))
        levels.append(level)
    return levels


def partition(calls: Sequence[Call], fixed: Container[str]) -> list[list[int]]:
    """The calls' positions, in groups that are by turns interpreted and planned. A stage ends with its last layers."""
    levels = _levels(calls, fixed)
    groups: list[list[int]] = [[] for _ in range(max(levels, default=0) + 2)]
    needed: set[tuple[int, str]] = set()
    for index, call in reversed(list(enumerate(calls))):
        level = levels[index]
        if level % 2 and call.op not in _LAYERS and needed.isdisjoint((level, name) for name in call.outputs):
            level += 1
        needed.update((level, name) for name in call.inputs if name)
        groups[level].append(index)
    return [group[::-1] for group in groups]
