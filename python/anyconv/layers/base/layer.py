"""Layer: a named tree of parameters, and a `forward` that is traced."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from ...backends import BackendType, Target
from ...errors import ModelError, ShapeError
from ...graph import Array, Edge, Origin, Parameter, Pin, State, active_tape, current_tape, is_trainable
from ...graph.limits import require_nesting, require_nodes
from ...graph.state import arrays_of
from ...system.files import PathLike
from ...text import printable
from . import calls, eager, numpy_layers, summary, weights
from .guards.packages import inherited_names
from .metadata import metadata_of, note_copy
from .ports import Port, Signature
from .tracing import Traces, note_edit

if TYPE_CHECKING:
    from ...runtime import Table


class Layer:
    """The base of every layer and model.

    A subclass sets its children and Parameters as attributes and defines `forward` on Edges. Or it defines
    `forward_propagation` and `backward_propagation` on NumPy arrays, and then it also works inside any model.
    """

    _revision = 0
    _is_in_frozen_layer = False  # for one that has no parameters to tell
    _backend_type: BackendType | None = None
    _target: Target | None = None  # set by Device.register_op

    @property
    def metadata(self) -> dict[str, str]:
        """Strings that are saved with the model."""
        return metadata_of(self)

    @metadata.setter
    def metadata(self, entries: dict[str, str]) -> None:
        metadata_of(self)  # so that earlier edits of the layer do not count against the new entries
        vars(self)["metadata"] = entries
        metadata_of(self)

    def forward(self, *edges: Any, **named: Any) -> Any:
        """Computes Edges from Edges. It is traced for each shape, type and mode, and when what it reads changes."""
        if not numpy_layers.is_custom(self):
            raise ModelError(f"{self.layer_type} defines neither forward nor forward_propagation.")
        return numpy_layers.record(self, edges)

    def __call__(self, *edges: Any, **named: Any) -> Any:
        tape = current_tape()
        if tape.training and tape.loss is not None and not self.training:
            tape.training = False
            try:
                return Layer.__call__(self, *edges, **named)
            finally:
                tape.training = True
        name, outer = tape.layer_names.get(id(self), tape.origin.layer), tape.origin.pin
        origin = Origin(name, self.layer_type, outer)
        if self._backend_type or self._target:
            target = self._target or (outer.target if outer else None)
            origin = Origin(name, self.layer_type, Pin(str(origin), self._backend_type, target))
        require_nesting(origin, tape.depth + 1, "layers")
        with tape.within(origin):
            tape.depth += 1
            try:
                result = (
                    numpy_layers.record(self, edges) if numpy_layers.is_custom(self) else self.forward(*edges, **named)
                )
            except ShapeError:
                if not tape.is_trial or (shape := self._example_shape()) is None:
                    raise
                result = self.forward(Edge(shape))
            finally:
                tape.depth -= 1
        calls.note_call(self, result)
        return result

    @property
    def training(self) -> bool:
        """True while it is traced for `fit`, `train_step` or `gradients`, unless it is frozen and a loss calls it."""
        tape = active_tape()
        if tape is None or not tape.training:
            return False
        return tape.loss is None or tape.loss is self or not self._is_frozen()

    @property
    def layer_type(self) -> str:
        return type(self).__name__

    @property
    def backend_type(self) -> BackendType | None:
        """The backend that this layer must run on, or None to let the session choose."""
        return self._backend_type

    @backend_type.setter
    def backend_type(self, backend: BackendType | str | None) -> None:
        self._backend_type = None if backend is None else BackendType(backend)

    def register_buffer(self, name: str, array: object) -> None:
        """Adds state that is saved but not trained. In `forward` the attribute is an Edge; `.data` has its values."""
        setattr(self, name, None if array is None else State(array))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """With their names in `state_dict`, frozen ones too. One that is shared comes once, under its first name."""
        seen: set[State] = set()
        for name, state in (self._states() if recurse else self._own_states()).items():
            if isinstance(state, Parameter) and state not in seen:
                seen.add(state)
                yield f"{prefix}.{name}" if prefix else name, state

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and buffers, by name."""
        note_copy(self)
        states = self._states()
        return {name: array.copy() for name, array in zip(states, arrays_of(states.values()), strict=True)}

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | PathLike, strict: bool = True
    ) -> weights.IncompatibleKeys:
        """Takes values from a dict of arrays or a safetensors file: all of them or, after an error, none.

        Unless `strict`, names that only one side has are passed over, as long as some name matches. They are returned
        as (missing_keys, unexpected_keys).
        """
        return weights.load(self, state_dict, strict=strict)

    def freeze(self, pattern: str = "*") -> None:
        """Stops training the parameters whose names match a glob."""
        self._set_frozen(pattern, True)

    def unfreeze(self, pattern: str = "*") -> None:
        """Trains the parameters whose names match a glob again."""
        self._set_frozen(pattern, False)

    def forward_propagation(self, *arrays: Any) -> Any:
        """Runs this layer at once, on arrays, in training mode."""
        return eager.forward(self, arrays)

    def backward_propagation(self, *output_grads: Any) -> Any:
        """Returns the input gradients for the last `forward_propagation`, and sets each parameter's `grad`."""
        return eager.backward(self, output_grads)

    def tune_kernel(self, *arrays: Any, effort: int = 2, seconds: float | None = None) -> None:
        """`Session.tune_kernels` for this layer alone, on the device that it is registered with or else the CPU."""
        eager.tune(self, arrays, effort, seconds)

    def summary(self, *input_shapes: Iterable[int]) -> Table[summary.Row]:
        """Output shapes, parameters and floating-point operations for each layer."""
        return summary.summarize(self, input_shapes)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        members = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple, set)) else ()
        if any(isinstance(member, (Layer, Parameter)) for member in members):
            raise ModelError(
                f"{self.layer_type}.{name} is a plain {type(value).__name__} of Layers or Parameters, which would be "
                "neither trained nor saved. Use ac.layers.ModuleList, or an attribute for each."
            )
        if isinstance(old, State) and value is not None and not isinstance(value, State):
            raise ModelError(f"{self.layer_type}.{name} is a {type(old).__name__}. Assign an array to its `.data`.")
        # Guards notice a new value of an attribute that only the user's own `forward` can read.
        is_users = (
            name in self.__dict__ and name not in inherited_names(type(self)) and not numpy_layers.is_custom(self)
        )
        super().__setattr__(name, value)
        if not is_users or isinstance(old, (Layer, State)) or isinstance(value, (Layer, State)):
            self._edited()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._edited()

    def __getstate__(self) -> dict[str, Any]:
        """Without caches, nor the revision, which another process could hand out again."""
        return {name: value for name, value in vars(self).items() if not name.startswith(("_cached_", "_revision"))}

    def __repr__(self) -> str:
        lines = [f"  ({printable(name)}): {child!r}".replace("\n", "\n  ") for name, child in self._children()]
        return "\n".join([f"{self.layer_type}(", *lines, ")"]) if lines else f"{self.layer_type}({self._describe()})"

    # What follows is for the rest of the package, and for its own subclasses to override.

    def _describe(self) -> str:
        return ""

    def _edited(self) -> None:
        if active_tape() is None:  # what a forward notes on its layer does not outdate that very trace
            self.__dict__["_revision"] = note_edit()

    @property
    def _traces(self) -> Traces:
        traces: Traces = self.__dict__.get("_cached_traces") or self.__dict__.setdefault("_cached_traces", Traces())
        return traces

    @property
    def _signature(self) -> Signature:
        return self._traces.structure(self).signature

    def _children(self) -> list[tuple[str, Layer]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Layer)]

    def _own_states(self) -> dict[str, State]:
        return {name: value for name, value in vars(self).items() if isinstance(value, State)}

    def _walk(self) -> Iterator[tuple[str, Layer]]:
        """This layer and all below it, by dotted name. A shared one comes once for each of its names."""
        pending: list[tuple[str, Layer, tuple[int, ...]]] = [("", self, (id(self),))]  # with the ids on the way there
        count = 1
        while pending:
            prefix, layer, path = pending.pop()
            yield prefix, layer
            if children := [(name, child) for name, child in layer._children() if id(child) not in path]:
                require_nesting(self.layer_type, len(path) + 1, "layers")
                require_nodes(self.layer_type, count := count + len(children), "layers")
                start = f"{prefix}." if prefix else ""
                pending += [(start + name, child, (*path, id(child))) for name, child in reversed(children)]

    def _states(self) -> dict[str, State]:
        return {
            f"{prefix}.{name}" if prefix else name: state
            for prefix, layer in self._walk()
            for name, state in layer._own_states().items()
        }

    def _parameters(self) -> dict[str, Parameter]:
        return {name: state for name, state in self._states().items() if isinstance(state, Parameter)}

    def _is_frozen(self) -> bool:
        parameters = self._parameters().values()
        return not any(map(is_trainable, parameters)) if parameters else self._is_in_frozen_layer

    def _layout(self, is_stored: weights.NameTest) -> weights.Layout:
        """Its own states, as a weight file with those names lists them."""
        return weights.Layout({name: (state,) for name, state in self._own_states().items()}, {})

    def _set_frozen(self, pattern: str, frozen: bool) -> None:
        weights.freeze(self, pattern, frozen)
        for prefix, layer in self._walk():
            if any(fnmatchcase(f"{prefix}.{name}".lstrip("."), pattern) for name in layer._own_states()):
                layer._freeze_buffers(frozen)
            is_frozen = layer._is_frozen()
            for _, child in layer._children():
                vars(child)["_is_in_frozen_layer"] = is_frozen
        note_edit()

    def _freeze_buffers(self, frozen: bool) -> None:
        """A glob has matched one of its own states."""

    def _freeze_constants(self, is_meant: weights.NameTest, frozen: bool) -> bool:
        """Freezes or unfreezes its own tensors that are no parameters, as a loaded model has. Whether any is meant."""
        return False

    def _require_supported(self) -> None:
        """Raises if no input could make it run, as a loaded model with an unknown operator does."""

    def _input_ports(self) -> tuple[Port, ...]:
        """The inputs that `forward` names. More may follow, if it takes `*edges`."""
        arguments = self._arguments(inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return tuple(Port(argument.name, optional=argument.default is not argument.empty) for argument in arguments)

    def _takes_more_inputs(self) -> bool:
        return bool(self._arguments(inspect.Parameter.VAR_POSITIONAL))

    def _arguments(self, *kinds: object) -> list[inspect.Parameter]:
        method = self.forward_propagation if numpy_layers.is_custom(self) else self.forward
        return [argument for argument in inspect.signature(method).parameters.values() if argument.kind in kinds]

    def _output_ports(self) -> tuple[Port, ...] | None:
        """The outputs, if they are known before tracing."""
        return None

    def _example_shape(self) -> tuple[int, ...] | None:
        """Some input that this layer accepts, so that a device can be asked about it before there is data."""
        return None


def require_layer(candidate: object, where: str) -> Layer:
    if not isinstance(candidate, Layer):
        hint = "; call the class to make one" if isinstance(candidate, type) else ""
        found = "an Edge" if isinstance(candidate, Edge) else repr(candidate)[:80]
        raise ModelError(f"{where} must be an ac.Layer, got {found}{hint}.")
    return candidate
