"""Runs one claim on arrays, without the compiler. Images lie amid NaN, which shows any stray read or write."""

import numpy as np
from ml_dtypes import bfloat16

from anyconv.backends import Address, Layout, Refusal, Step, View
from anyconv.backends.storage_types import BFLOAT16, FLOAT32, exact_type
from anyconv.backends.view import CHANNELS_LAST
from anyconv.graph import FLOAT, HOST, Block, Constant, Edge, Tape
from anyconv.ops.primitives import MAP, Instruction, Program, Result


def record(primitive, *inputs, **attrs):
    """A node that reads Edges, or new Edges for arrays."""
    edges = [x if isinstance(x, Edge) else Edge(x.shape, x.dtype) for x in inputs]
    with Tape().active() as tape:
        primitive.apply(*edges, **attrs)
    return tape.nodes[-1]


def map_node(expressions, inputs, shape, reductions=None, axes=(), dtypes=None):
    """A MAP from nested tuples such as ("add", 0, 1.5), in which an int is an input and a float a constant."""
    code = {}

    def number(term):
        if isinstance(term, tuple):
            instruction = Instruction(term[0], tuple(map(number, term[1:])))
        else:
            instruction = Instruction("input" if isinstance(term, int) else "constant", (), term)
        return code.setdefault(instruction, len(code))

    results = tuple(map(Result, map(number, expressions), reductions or [None] * len(expressions)))
    program = Program(tuple(code), results, tuple(axes))
    return record(MAP, *inputs, program=program, shape=tuple(shape), dtypes=dtypes or (FLOAT,) * len(results))


def integers(rng, *shape):
    """Small whole numbers, on which every order of summation is exact."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def fractions(rng, *shape):
    """The guard keeps whole numbers from Winograd and the FFT. These reach them, and fit in float16."""
    return rng.uniform(-3, 3, shape).astype(np.float16).astype(np.float32)


# Inputs: 0 the convolution, 1 per channel, 2 of the same shape, 3 per sample and channel, 4 per pixel.
EPILOGUES = [
    (("max", 0, 0.0), lambda y, c, r, s, p: np.maximum(y, 0)),
    (("min", ("max", ("add", 2, ("add", 0, 1)), 0.0), 6.0), lambda y, c, r, s, p: np.clip(y + c + r, 0, 6)),
    (("max", ("min", 0, -1.0), 2.0), lambda y, c, r, s, p: np.maximum(np.minimum(y, -1), 2)),
    (("add", ("max", 0, 0.0), 2), lambda y, c, r, s, p: np.maximum(y, 0) + r),
    (("add", 0, 0), lambda y, c, r, s, p: y + y),
    (("mul", ("add", 0, 2), ("abs", ("add", 0, 2))), lambda y, c, r, s, p: (y + r) * abs(y + r)),
    (("sub", ("mul", ("add", 0, 3), ("neg", 1)), 4), lambda y, c, r, s, p: (y + s) * -c - p),
]


def epilogue_shapes(shape):
    return [(shape[1], 1, 1), shape, (*shape[:2], 1, 1), shape[2:]]


class Surroundings:
    def __init__(self, follower=None):
        self.follower = follower

    def epilogue(self, node):
        return self.follower

    def prologue(self, node):
        return None

    def reader(self, node):
        return None

    def first_reader(self, node):
        return None

    def is_static(self, edge):
        return True


def _dtype(type):
    return bfloat16 if type is BFLOAT16 else type.numpy


class Builder:
    """`is_bf16(edge)` says where the precision pass would store that type. An input gets it only if it is exact."""

    def __init__(self, arrays, gap=0, is_bf16=lambda edge: False):
        self.arrays, self.gap, self.is_bf16 = arrays, gap, is_bf16
        self.memory, self.steps, self.written = {}, [], {}

    def array(self, view):
        strides = [stride * view.type.itemsize for stride in view.strides]
        memory = self.memory[view.buffer]
        return np.ndarray(view.shape, _dtype(view.type), memory, view.offset * view.type.itemsize, strides)

    def scratch(self, shape, type=FLOAT32, order=None):
        view = View.new(HOST, shape, type, order)
        self.memory[view.buffer] = np.full(view.size, np.nan if type.logical == FLOAT else 1, _dtype(type)).view(
            type.numpy
        )
        return view

    def _place(self, edge, layout, order, may_round):
        type = BFLOAT16 if may_round and edge.dtype == FLOAT and self.is_bf16(edge) else exact_type(edge.dtype)
        if layout is not Layout.IMAGE:
            return self.scratch(edge.shape, type, order if layout is Layout.ANY else None)
        batch, channels, height, width = edge.shape
        wide = self.scratch((batch, channels + self.gap, height, width), type, CHANNELS_LAST)
        return wide.sliced([range(batch), range(self.gap, self.gap + channels), range(height), range(width)])

    def read(self, edge, layout=Layout.ANY):
        """With Layout.ANY, the axes lie in the order in which the array's do."""
        array = edge.array if isinstance(edge, Constant) else self.arrays[edge]
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        fits = not isinstance(edge, Constant) and array.dtype == FLOAT and not (array.view(np.uint32) & 0xFFFF).any()
        view = self._place(edge, layout, order, fits)
        self.array(view)[...] = array
        return view

    def write(self, edge, layout=Layout.ANY, *, exact=False):
        self.written[edge] = self._place(edge, layout, None, not exact)
        return self.written[edge]

    def add(self, kernel, reads, writes, label=None):
        hash(kernel)
        self.steps.append(Step(kernel, tuple(reads), tuple(writes)))

    def link(self, engine):
        """The segment, and the blocks that it runs on."""
        addresses = {buffer: Address(False, slot, 0) for slot, buffer in enumerate(self.memory)}
        return engine.link(self.steps, addresses), [Block(array) for array in self.memory.values()]

    def run(self, engine):
        segment, blocks = self.link(engine)
        segment.run(segment.bind([]), blocks, [])


def claims(engine, node, follower=None):
    """(backend, claim) for every way in which the engine can compute the node."""
    for implementation in engine.implementations[node.op]:
        found = implementation.claims(node, Surroundings(follower))
        if not isinstance(found, Refusal):
            yield from ((implementation.backend, claim) for claim in found)


def run_claim(engine, claim, arrays, outputs, gap=0, is_bf16=lambda edge: False):
    builder = Builder(arrays, gap, lambda edge: BFLOAT16 in claim.types and is_bf16(edge))
    claim.emit(builder)
    builder.run(engine)
    results = [builder.array(builder.written[edge]).copy() for edge in outputs]
    for view in builder.written.values():
        if view.type.logical == FLOAT:
            builder.array(view)[...] = np.nan
            assert np.isnan(builder.memory[view.buffer].view(_dtype(view.type))).all(), (
                f"{claim.algorithm} wrote outside its output"
            )
    return results


def run_all(engine, node, arrays, gap=0):
    """(name, outputs) for every claim on a node."""
    values = dict(zip(node.inputs, arrays, strict=True))
    return [
        (f"{backend} {claim.algorithm}", run_claim(engine, claim, values, node.outputs, gap))
        for backend, claim in claims(engine, node)
    ]


def is_tiled(name):
    return "winograd" in name or "fft" in name


def is_fast_algorithm(name):
    """Whether it computes in float32, but rounds otherwise than a direct sum."""
    return is_tiled(name) or "split bf16" in name or "paired" in name


def assert_matches(name, found, expected, sums=1, is_exact=True):
    """Exactly, or within what a fast algorithm may round. An epilogue may shrink `sums`, but not that."""
    if not is_exact:
        assert np.linalg.norm(found - expected) <= 2e-5 * max(np.linalg.norm(expected), np.linalg.norm(sums), 1), name
    elif not np.array_equal(found, expected):
        np.testing.assert_array_equal(found, expected, err_msg=name)
