"""Changes to an ONNX model and its inputs that keep it a protobuf. Many keep it a valid model, too."""

import math

import numpy as np

import onnx
from fuzz import onnx_seeds
from fuzz.mutators import FLOATS, INTEGERS, STRINGS, pick
from onnx import AttributeProto, helper, numpy_helper

_TYPES = ["float32", "float16", "float64", "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
_WORDS = """
    NOTSET VALID SAME_UPPER SAME_LOWER nearest linear cubic bilinear constant reflect edge wrap zeros border reflection
    half_pixel half_pixel_symmetric align_corners asymmetric tf_crop_and_resize floor ceil not_larger not_smaller none
    add mul max min mean sum avg reverse bidirectional Relu Affine CRD tanh ii->i ...ij,...jk ij,ij-> ...->... ,->
""".split()  # noqa: SIM905


class Mutant:
    def __init__(self, rng, model, inputs, folder):
        self.rng, self.model, self.graph, self.inputs, self.folder = rng, model, model.graph, inputs, folder
        self.count, self.vast = 0, set()

    def pick(self, choices):
        return pick(self.rng, list(choices))

    def chance(self, probability):
        return self.rng.random() < probability

    def integer(self, near=0):
        if self.chance(0.3):
            return self.pick([*INTEGERS, 1000, 2**16, 2**24 - 1, 2**40])
        return self.pick([0, 1, -1, 2, 3, -2, 4, 5, 9, near // 2, min(near, 2**62) + 1, max(near, -(2**62)) - 1])

    def real(self):
        return self.pick(
            [*(each for each in FLOATS if each != 1e300), 1.0, 2.0, 0.3, 7.5, -100.0, 1e4, 1e7, 1e10, -1e19]
        )

    def text(self):
        return self.pick(_WORDS if self.chance(0.9) else STRINGS)

    def fresh(self):
        self.count += 1
        return f"new{self.count}"

    def node(self):
        return self.pick(self.graph.node)

    def tensor_name(self):
        computed = (name for node in self.graph.node for name in node.output)
        return self.pick([*self.inputs, *(each.name for each in self.graph.initializer), *computed, "", "absent"])

    def store(self, array):
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array), self.fresh()))
        return self.graph.initializer[-1].name

    def listed(self, old, make):
        """A list that is longer, shorter, or has other entries."""
        new = list(old) or [make() for _ in range(self.pick([1, 2, 2, 4]))]
        if self.chance(0.2):
            return self.pick([[], new[1:], new + new[:1], new * 2, new[::-1], new * 20])
        if self.chance(0.3):
            return [make()] * len(new)
        new[self.rng.integers(len(new))] = make()
        return new

    def changed(self, array):
        """With other values, another shape or another type."""
        kind = self.pick(["values", "values", "values", "shape", "shape", "type"])
        if kind == "type":
            return array.astype(self.pick(_TYPES))
        if kind == "shape":
            shape = self.listed(array.shape, lambda: self.pick([0, 1, 1, 2, 3, 4, 17]))
            shape = shape if math.prod(filter(None, shape)) < 20_000 and len(shape) <= 32 else shape[:1]
            return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)
        value = self.real() if array.dtype.kind == "f" else self.integer()
        return np.where(
            self.rng.random(array.shape) < self.pick([0.1, 0.5, 1]), np.array(value).astype(array.dtype), array
        )

    # The mutations.

    def attribute(self):
        node = self.graph.node[-1] if self.chance(0.7) else self.node()
        known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
        old = {each.name: each for each in node.attribute}
        if not known and self.chance(0.95):
            return self.all_operands()
        name = self.pick(sorted({*known, *old}) or ["axis"])
        kind = old[name].type if name in old else known[name].type.value if name in known else AttributeProto.INT
        kind = self.pick(AttributeProto.AttributeType.values()) if self.chance(0.03) else kind
        if name in old and self.chance(0.1):
            return node.attribute.remove(old[name])
        new = old[name] if name in old else node.attribute.add(name=name)
        new.type = kind
        match kind:
            case AttributeProto.INT:
                new.i = self.integer(new.i)
            case AttributeProto.FLOAT:
                new.f = self.real()
            case AttributeProto.STRING:
                new.s = self.text().encode()
            case AttributeProto.INTS:
                new.ints[:] = self.listed(new.ints, self.integer)
            case AttributeProto.FLOATS:
                new.floats[:] = self.listed(new.floats, self.real)
            case AttributeProto.STRINGS:
                new.strings[:] = self.listed(new.strings, lambda: self.text().encode())
            case AttributeProto.TENSOR:
                new.t.CopyFrom(numpy_helper.from_array(self.changed(np.ones(1, np.float32))))

    def operand(self):
        if self.inputs:
            name = self.pick(self.inputs)
            self.inputs[name] = self.changed(self.inputs[name])

    def all_operands(self):
        """They change alike, and so may still fit one another."""
        size, new, dtype = self.pick([1, 2, 3, 4, 5]), self.pick([0, 0, 1, 7]), self.pick([*_TYPES, "bool"])
        first = next(iter(self.inputs.values()), np.zeros(()))
        change = self.pick(
            [
                lambda x: np.resize(x, [new if each == size else each for each in x.shape]),
                lambda x: x.astype(dtype) if x.dtype == first.dtype else x,
                lambda x: x[0] if x.ndim == first.ndim and x.ndim and len(x) else x,
                lambda x: x[..., None] if x.ndim == first.ndim < 32 else x,
            ]
        )
        self.inputs = {name: np.asarray(change(array)) for name, array in self.inputs.items()}

    def initializer(self):
        if self.graph.initializer:
            tensor = self.pick(self.graph.initializer)
            tensor.CopyFrom(numpy_helper.from_array(self.changed(numpy_helper.to_array(tensor)), tensor.name))

    def computed_operand(self):
        """Its values then escape the checks of inputs and constants. It may be a view far larger than memory."""
        node = self.node()
        if node.input:
            index, name = self.rng.integers(len(node.input)), self.fresh()
            x, shape = node.input[index], self.listed([1] * self.pick([1, 1, 2, 4]), lambda: abs(self.integer()) // 2)
            op, inputs = self.pick([("Max", [x, x]), ("Max", [x, x]), ("Expand", [x, self.store(np.int64(shape))])])
            node.input[index] = name
            self.graph.node.insert(list(self.graph.node).index(node), helper.make_node(op, inputs, [name]))

    def vast_operands(self):
        """Axes of one size all get another, far larger, by an Expand."""
        if self.vast:
            return
        sizes = [size for array in list(self.inputs.values())[: self.pick([1, 1, 9])] for size in array.shape]
        old, new = self.pick(sizes or [1]), self.pick([300, 5000, 2**17, 2**22, 2**24 + 1, 2**31, 2**40, 2**47])
        for name, array in list(self.inputs.items()):
            axes = [axis for axis, size in enumerate(array.shape) if size == old][self.pick([0, -1]) :]
            if old and axes:
                small, shape = self.fresh(), [new if axis in axes else size for axis, size in enumerate(array.shape)]
                self.inputs[small] = self.inputs.pop(name)[
                    tuple(slice(1 if axis in axes else None) for axis in range(array.ndim))
                ]
                self.vast.add(small)
                self.graph.node.insert(0, helper.make_node("Expand", [small, self.store(np.int64(shape))], [name]))

    def follower(self):
        """Another seed's node reads an output, with that seed's other operands."""
        model, inputs = onnx_seeds.of_one_operator(self.rng)
        node, port = model.graph.node[-1], self.pick(self.graph.output)
        others = [self.store(inputs[name]) if name in inputs else "" for name in node.input[1:]]
        node.input[:], node.output[:] = [port.name, *others], [self.fresh() for _ in node.output]
        self.graph.node.append(node)
        port.CopyFrom(onnx.ValueInfoProto(name=node.output[0]))

    def wiring(self):
        node = self.node()
        names = node.input if self.chance(0.75) else node.output
        names[:] = self.listed(names, self.tensor_name if self.chance(0.8) else self.fresh)

    def output(self):
        self.graph.output.add(name=self.tensor_name())

    def operator(self):
        node = self.node()
        node.op_type = self.pick(onnx_seeds.by_operator())
        del node.attribute[self.pick([0, 0, 99]) :]

    def opset(self):
        self.model.opset_import[0].version = int(self.rng.integers(6, onnx.defs.onnx_opset_version() + 1))

    def function(self):
        """Moves a node into a function, which gets its attributes by reference."""
        node, name = self.node(), self.fresh()
        body = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
        for each in node.attribute:
            body.attribute.add(name=each.name, ref_attr_name=each.name, type=each.type)
        attributes = [each.name for each in node.attribute]
        self.model.functions.append(
            helper.make_function("local", name, node.input, node.output, [body], self.model.opset_import, attributes)
        )
        self.model.opset_import.add(domain="local", version=1)
        node.op_type, node.domain = name, "local"

    def branch(self):
        """Moves a node into both branches of an If on a constant, on a size, or on the data."""
        node, size, condition = self.node(), self.fresh(), self.fresh()
        inner = onnx.NodeProto.FromString(node.SerializeToString())
        inner.output[:] = [self.fresh() for _ in node.output]
        graph = helper.make_graph([inner], "branch", [], [onnx.ValueInfoProto(name=name) for name in inner.output])
        source = self.pick([*node.input[:1], self.store(0), self.store(np.zeros(0))])
        node.CopyFrom(helper.make_node("If", [condition], list(node.output), then_branch=graph, else_branch=graph))
        self.graph.node.insert(0, helper.make_node(self.pick(["Size", "Size", "Abs"]), [source], [size]))
        self.graph.node.insert(1, helper.make_node("Cast", [size], [condition], to=onnx.TensorProto.BOOL))

    # What follows comes after the others, which could not work on its results.

    def settle_inputs(self):
        """Some inputs become initializers. The others are declared as they now are, or loosely."""
        del self.graph.input[:]
        share = self.pick([0, 0.3, 0.6, 1])
        for index, (name, array) in enumerate(list(self.inputs.items())):
            if self.chance(
                share / 4 if not index or name in self.vast else max(share, 0.7 * (array.dtype == np.int64))
            ):
                self.graph.initializer.append(numpy_helper.from_array(self.inputs.pop(name), name))
                continue
            shape = self.pick([array.shape, array.shape, None, [None] * array.ndim])
            self.graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
            )

    def external_data(self):
        if self.graph.initializer:
            tensor = self.pick(self.graph.initializer)
            (self.folder / "data").write_bytes(bytes(8) + tensor.raw_data)
            entries = {"location": "data", "offset": "8", "length": str(len(tensor.raw_data))}
            entries[self.pick([*entries, "checksum"])] = self.pick(
                [str(self.integer()), self.text(), ".", "model.onnx"]
            )
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=value)

    def any_field(self):
        """Walks down the protobuf, and sets or clears what it ends at."""
        message = self.model
        while True:
            used = [field for field, _ in message.ListFields()]
            field = self.pick(used if used and self.chance(0.8) else message.DESCRIPTOR.fields)
            field = (
                self.model.DESCRIPTOR.fields_by_name["graph"] if message is self.model and self.chance(0.6) else field
            )
            value = getattr(message, field.name)
            is_list = hasattr(value, "extend")
            if self.chance(0.05):
                return message.ClearField(field.name)
            if field.message_type is None:
                break
            message = value if not is_list else self.pick(value) if value and self.chance(0.9) else value.add()
        make = {
            field.TYPE_STRING: self.pick([self.text, self.tensor_name]),
            field.TYPE_BYTES: lambda: self.rng.bytes(self.pick([0, 1, 4, 8])),
            field.TYPE_FLOAT: self.real,
            field.TYPE_DOUBLE: self.real,
            field.TYPE_INT64: self.integer,
            field.TYPE_ENUM: lambda: self.pick(field.enum_type.values_by_number),
        }.get(field.type, lambda: int(self.rng.integers(30)))
        if is_list:
            value[:] = self.listed(value, make)
        else:
            setattr(message, field.name, make())


_WEIGHTS = {
    Mutant.attribute: 12,
    Mutant.operand: 10,
    Mutant.all_operands: 5,
    Mutant.initializer: 2,
    Mutant.computed_operand: 4,
    Mutant.vast_operands: 5,
    Mutant.follower: 4,
    Mutant.wiring: 3,
    Mutant.output: 1,
    Mutant.operator: 2,
    Mutant.opset: 2,
    Mutant.function: 1,
    Mutant.branch: 1,
}
_MUTATIONS = [mutation for mutation, weight in _WEIGHTS.items() for _ in range(weight)]


def mutant(rng, folder):
    """A model and its inputs by name. Its external data is in the folder."""
    seed = onnx_seeds.of_many_operators if rng.random() < 0.06 else onnx_seeds.of_one_operator
    found = Mutant(rng, *seed(rng), folder)
    for port in found.graph.output if found.chance(0.7) else ():
        port.ClearField("type")
    with np.errstate(all="ignore"):
        for _ in range(found.pick([0, 1, 1, 1, 1, 2, 2, 2, 3, 4])):
            found.pick(_MUTATIONS)(found)
    found.settle_inputs()
    for mutation, probability in ((Mutant.external_data, 0.03), (Mutant.any_field, 0.12)):
        if found.chance(probability):
            mutation(found)
    return found.model, found.inputs
