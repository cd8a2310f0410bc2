"""`anyconv inspect`: a model's inputs, outputs and layers, and the steps of its plan."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..graph import Edge
from ..graph.deferred import Deferred
from ..layers.base.ports import Port
from ..runtime import Row, Table
from ..system.files import atomic_write
from ..text import printable
from . import options as shared
from .command import Command, Report, require_output
from .diagram import diagram
from .opening import open_model


def _add_arguments(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_shapes(parser)
    parser.add_argument("--draw", type=Path, metavar="FILE.svg", help="draw the steps, coloured by backend")
    shared.add_device(parser)


def _described(ports: Sequence[Port], edges: Sequence[Edge]) -> list[dict[str, Any]]:
    return [
        {
            "name": port.name,
            "dtype": str(port.dtype or edge.dtype),
            "declared_shape": port.shape,
            "shape": None if isinstance(edge, Deferred) else edge.shape,
        }
        for port, edge in zip(ports, edges, strict=True)
    ]


def _line(port: dict[str, Any]) -> str:
    declared = port["declared_shape"]
    shape = "a shape that depends on the data" if port["shape"] is None else port["shape"]
    spelled = ", ".join("?" if size is None else str(size) for size in declared or ())
    remark = "" if declared in (None, shape) else f", declared ({spelled})"
    return printable(f"  {port['name']}: {port['dtype']} {shape}{remark}")


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def _run(options: Namespace) -> Report:
    if options.draw:
        require_output(options.draw, ".svg")
    model = open_model(options.model, trained=False)
    session, runner = shared.session_for(model.layer, options), shared.runner_for(model.layer, options)
    with model.at_shapes(options.shape) as shapes:
        plan, layers = runner.plan(model.blanks(shapes))[0], model.layer.summary(*shapes)
    steps, trace = plan.rows, runner.trace(model.layer._signature.specs_for(shapes))
    inputs = _described(model.inputs, trace.inputs)
    outputs = _described(model.layer._output_ports() or [Port(name) for name in session.output_names], trace.outputs)
    if options.draw:
        with atomic_write(options.draw) as temporary:
            title = f"{Path(model.name).name} at {', '.join(map(str, shapes))}"
            temporary.write_bytes(diagram(plan, title))
    metadata = model.layer.metadata
    facts = {
        "inputs": inputs,
        "outputs": outputs,
        "metadata": metadata,
        "parameters": sum(math.prod(each.shape) for each in set(model.layer._parameters().values())),
        "flops": sum(row.flops for row in layers),
        "layers": [vars(row) for row in layers],
        "steps": [vars(row) for row in steps],
    }
    first = runner.engine.name  # refusals matter to a reader only where work leaves it
    sections = {
        "Inputs": "\n".join(map(_line, inputs)),
        "Outputs": "\n".join(map(_line, outputs)),
        "Metadata": "\n".join(printable(f"  {key}: {_shortened(text)}") for key, text in metadata.items()),
        "Layers": str(layers),
        "Steps": str(Table(Row, [replace(row, refused={}) if row.device == first else row for row in steps])),
    }
    return Report(facts, "\n\n".join(f"{title}\n{text}" for title, text in sections.items() if text))


INSPECT = Command(
    "inspect",
    "show a model's inputs, outputs and layers, and where each would run",
    "resnet18 --draw resnet18.svg",
    _add_arguments,
    _run,
)
