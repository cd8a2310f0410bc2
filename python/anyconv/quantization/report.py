"""The report of a quantization: how far the outputs moved, and which layers stayed float."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler import Placement
from ..graph import Array, Edge
from ..layers.base.ports import Port
from ..onnx.network import Network
from ..text import printable
from .probe import Edges, Probe, Sample, replay


@dataclass(frozen=True)
class Report:
    samples: int  # that were used, for calibration and for this report
    errors: Mapping[str, float]  # for each output, the RMS of its change over its standard deviation
    agreement: float | None  # the share of samples whose top class is unchanged, if the first output is a vector
    int8_share: float  # of the multiplications
    float_layers: Mapping[str, str]  # with the reason for each

    def __str__(self) -> str:
        samples = f"{self.samples} calibration sample{'s' * (self.samples > 1)}"
        lines = [f"{self.int8_share:.1%} of the multiplications are in int8. On {samples}:"]
        lines += [f'  "{name}" moved by {error:.1%} of its standard deviation' for name, error in self.errors.items()]
        if self.agreement is not None:
            lines.append(f"  the top class is unchanged for {self.agreement:.1%}")
        lines.append("Left in float:" if self.float_layers else "No layer is left in float.")
        lines += [f"  {name}: {reason}" for name, reason in self.float_layers.items()]
        return "\n".join(map(printable, lines))


def _moments(before: Array, after: Array) -> tuple[float, float, float]:
    """The mean, the variance and the mean squared change. An infinity, as of a masked logit, has no distance."""
    is_finite = np.isfinite(before) & np.isfinite(after)
    before, after = before[is_finite], after[is_finite]
    return (before.mean(), before.var(), np.mean((after - before) ** 2)) if before.size else (0, 0, 0)


def compare(
    original: Network, quantized: Network, names: Sequence[str], placement: Placement, samples: Sequence[Sample]
) -> tuple[dict[str, float], float | None]:
    """A Report's `errors` for these tensors, and its `agreement` for the first."""
    networks = [network.up_to([Port(name) for name in names]) for network in (original, quantized)]

    def measure(inputs: Edges) -> dict[tuple[int, str], Edge]:
        runs = enumerate(replay(network, inputs) for network in networks)
        return {(index, name): edges[name] for index, edges in runs for name in names}

    moments: dict[str, list[tuple[float, ...]]] = {name: [] for name in names}
    agreements: list[bool] = []
    for found in Probe(original.inputs, placement, measure).run(samples):
        for name in names:
            before, after = found[0, name].astype(float), found[1, name]
            moments[name].append(_moments(before, after))
            if name == names[0] and before.ndim > 1 and 1 < before.shape[1] == before[0].size:
                agreements.extend((before.argmax(1) == after.argmax(1)).flat)
    errors = {}
    for name, rows in moments.items():
        means, variances, squares = np.transpose(rows)
        errors[name] = float(np.sqrt(squares.mean() / (means.var() + variances.mean() or 1)))
    return errors, float(np.mean(agreements)) if agreements else None
