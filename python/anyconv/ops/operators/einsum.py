"""Einsum, decomposed into views, sums and matmuls."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from ...graph import Edge, operator, shape_error
from ..primitives.views import along, permute, reshape, take
from .checks import require_numbers
from .linear import matmul
from .reductions import total

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


class _Operand(NamedTuple):
    edge: Edge
    labels: list[str]  # one for each axis; those of an ellipsis are numbers, which count from its end

    def size(self, labels: Sequence[str]) -> list[int]:
        return [self.edge.shape[self.labels.index(label)] for label in labels]

    def arranged(self, *groups: Sequence[str]) -> Edge:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return reshape(permute(self.edge, order), [math.prod(self.size(group)) for group in groups])

    def keeping(self, wanted: Container[str]) -> _Operand:
        """Summed over all other labels."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        kept = [label for label in self.labels if label in wanted]
        return _Operand(reshape(total(self.edge, axes), self.size(kept)), kept)


def _labels(term: str, hidden: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(hidden, 0, -1)) if dots else ()), *after]


def _with_distinct_labels(x: Edge, labels: list[str]) -> _Operand:
    """A label that is there twice takes a diagonal, which is an even stride through both axes."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            others = [axis for axis in range(x.ndim) if axis not in (first, second)]
            size = x.shape[first]
            flat = reshape(permute(x, [*others, first, second]), [*(x.shape[axis] for axis in others), size * size])
            diagonal = take(flat, along(flat.shape, len(others), range(0, size * size, size + 1)))
            return _with_distinct_labels(diagonal, [*(labels[axis] for axis in others), label])
    return _Operand(x, labels)


def _contracted(a: _Operand, b: _Operand, wanted: set[str]) -> _Operand:
    a, b = a.keeping(wanted | set(b.labels)), b.keeping(wanted | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    depth = [label for label in a.labels if label not in wanted]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    left, right = a.arranged(batch, rows, depth), b.arranged(batch, depth, columns)
    return _Operand(reshape(matmul(left, right), a.size(batch + rows) + b.size(columns)), batch + rows + columns)


@operator("Einsum")
def einsum(*inputs: Edge, equation: str) -> Edge:
    require_numbers(*inputs)
    text = equation.replace(" ", "")
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    refusal = shape_error(f'cannot apply "{equation}" to shapes {", ".join(str(x.shape) for x in inputs)}.')
    if not _EQUATION.fullmatch(text) or len(terms) != len(inputs):
        raise refusal
    hidden = [x.ndim - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=True)]
    labelled = [_labels(term, count) for term, count in zip(terms, hidden, strict=True)]
    once = sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1)
    result = _labels(right if arrow else "..." + "".join(once), max(hidden))

    sizes: dict[str, int] = {}
    for x, labels in zip(inputs, labelled, strict=True):
        if len(labels) != x.ndim:
            raise refusal
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise refusal
    if len(set(result)) < len(result) or not set(result) <= {label for labels in labelled for label in labels}:
        raise refusal
    if len(inputs) == 1 and sorted(labelled[0]) == sorted(result):  # as a Transpose, so that two of them cancel
        return permute(inputs[0], [labelled[0].index(label) for label in result])

    operands = []
    for x, labels in zip(inputs, labelled, strict=True):  # with no axes of size 1, nothing needs to broadcast
        real = [axis for axis, size in enumerate(x.shape) if size != 1]
        squeezed = reshape(x, [x.shape[axis] for axis in real])
        operands.append(_with_distinct_labels(squeezed, [labels[axis] for axis in real]))
    last_uses = {label: index for index, operand in enumerate(operands) for label in operand.labels}
    contraction = operands[0]
    for index, operand in enumerate(operands[1:], 1):
        contraction = _contracted(
            contraction, operand, {*result, *(label for label in last_uses if last_uses[label] > index)}
        )
    return contraction.keeping(result).arranged(*([label] if label in sizes else [] for label in result))
