"""The operators: ONNX's names, inputs and attributes as of opset 20, each lowered to primitives.

Layers, `ac.ops` and ONNX files all reach them through `graph.OPERATORS`, which importing this package fills. They check
their inputs; primitives do not. `activations.py` has the simplest examples.
"""

from . import (
    activations,
    arithmetic,
    arrangement,
    casts,
    constants,
    convolution,
    einsum,
    filtering,
    indexing,
    linear,
    logic,
    normalization,
    pooling,
    quantization,
    random,
    ranking,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    trigonometry,
    unpooling,
)

__all__ = [
    "activations",
    "arithmetic",
    "arrangement",
    "casts",
    "constants",
    "convolution",
    "einsum",
    "filtering",
    "indexing",
    "linear",
    "logic",
    "normalization",
    "pooling",
    "quantization",
    "random",
    "ranking",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "sequences",
    "shapes",
    "trigonometry",
    "unpooling",
]
