"""Functions of Edges, for use in `forward` and in losses. They follow `torch.nn.functional`."""

from . import operators as _operators  # noqa: F401 (fills the table of operators)
from .functional.activations import (
    dropout,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_softmax,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from .functional.normalization import batch_norm, layer_norm
from .functional.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool1d, max_pool2d
from .functional.tensors import abs, cast, cat, clamp, erf, exp, flatten, log, maximum, minimum, pad, sqrt, where
from .functional.weighted import conv1d, conv2d, conv_transpose2d, linear

__all__ = [
    "abs",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "cast",
    "cat",
    "clamp",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "dropout",
    "erf",
    "exp",
    "flatten",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "maximum",
    "minimum",
    "pad",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "sqrt",
    "tanh",
    "where",
]
