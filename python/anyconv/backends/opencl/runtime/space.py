"""The memory of one OpenCL device, and the queue whose order makes it safe to reuse."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ...._native import Kernel
from ....errors import DeviceError
from ....graph import Array, Block, DType, Shape, Space
from .clock import tick_seconds
from .context import DeviceContext
from .driver import driver_calls, is_forked, keep_in_children
from .limits import Limits

_serials = itertools.count()
_UNLOCKED = ("__init__", "__len__", "__hash__", "__repr__")  # the methods of an array that must work anywhere
_SPARE_BYTES = 64 << 20  # of dropped arrays that the pool may keep, however few are in use


class Memory:
    """A Block's storage. The serial lets a kernel remember which buffer it points at without keeping that alive."""

    __slots__ = ("buffer", "serial", "token")

    def __init__(self, buffer: cl.Buffer, token: object = None) -> None:
        self.buffer, self.serial, self.token = buffer, next(_serials), token


def _array_type(space: OpenCLSpace) -> type[pyopencl.array.Array]:
    """The arrays that callers get. Their methods call into the driver too, so they take the lock."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            with space.exclusive():
                return method(*arguments, **options)

        return call

    class DeviceArray(pyopencl.array.Array):
        def __del__(self) -> None:
            if events := getattr(self, "events", None):
                self.events = []
                space.discard(events)

    for name, member in vars(pyopencl.array.Array).items():
        if name in ("real", "imag"):
            setattr(DeviceArray, name, property(locked(member.fget)))
        elif inspect.isfunction(member) and name not in _UNLOCKED and (name[0] != "_" or name.endswith("__")):
            setattr(DeviceArray, name, locked(member))
    return DeviceArray


class OpenCLSpace(Space):
    """Everything that touches these blocks goes through `queue`, in order. So none needs an event of its own."""

    alignment = 256  # whole cache lines; kernels need only that of a vector

    def __init__(self, context: DeviceContext, device: cl.Device, limits: Limits, name: str) -> None:
        self.name, self.capacity, self.largest_block = name, limits.capacity, limits.largest_block
        self.is_concurrent = limits.gpu
        self.context = context.context
        self.queue = context.queues[device].compute
        self.side_queue = context.queues[device].side  # a run that uses it joins it to `queue` again
        self._lock = threading.RLock()
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.queue))
        self._array_type = _array_type(self)
        self._template = functools.lru_cache(maxsize=64)(self._describe)
        self._held: dict[int, Sequence[cl.Buffer | Kernel]] = {}
        self._dropped: deque[cl.Buffer | Kernel | list[cl.Event]] = deque()
        keep_in_children(self)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """For calls into the driver. NVIDIA's crashes if threads copy arrays and make kernels side by side."""
        with driver_calls(self.name), self._lock:
            yield
        if self._dropped:
            self._release()

    def hold(self, resources: Sequence[cl.Buffer | Kernel]) -> object:
        """A token for their user to keep. Whichever thread drops it, they are then released under the lock."""
        token = np.empty(0)  # unseen by the cycle collector, which also finalizes objects that a __del__ then revives
        self._held[id(token)] = resources
        weakref.finalize(token, self._drop, id(token)).atexit = False
        return token

    def _drop(self, key: int) -> None:
        self._dropped.extend(self._held.pop(key))
        self._release()

    def discard(self, events: list[cl.Event]) -> None:
        """Keeps the list alive until the lock is held, since an event is released with its last reference."""
        self._dropped.append(events)

    def _release(self) -> None:
        """A finalizer must not wait. Whoever has the lock comes here on leaving it."""
        if is_forked() or not self._lock.acquire(blocking=False):
            return
        try:
            while self._dropped:
                if not isinstance(resource := self._dropped.pop(), list):
                    resource.release()
                del resource
        finally:
            self._lock.release()

    @functools.cached_property
    def tick(self) -> float | None:
        """The seconds in a unit of the driver's timestamps; None if it has no clock. The caller holds the lock."""
        return tick_seconds(self.queue)

    def _require_room(self, nbytes: int) -> None:
        if nbytes > self.largest_block:
            raise DeviceError(
                f"{self.name} cannot allocate {nbytes:,} bytes at once; its limit is {self.largest_block:,}. Use a "
                'smaller batch, or devices="cpu".'
            )

    def allocate(self, nbytes: int) -> Block:
        self._require_room(nbytes)
        with self.exclusive():
            self._pool.free_held()  # outputs that were dropped; a run that repeats allocates nothing here
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 4))
            # Drivers allocate at the first use. Let that be now, so that a lack of memory shows here.
            cl.enqueue_migrate_mem_objects(self.queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        return Block(Memory(buffer, self.hold([buffer])))

    def zeros(self, nbytes: int) -> Block:
        block = self.allocate(nbytes)
        with self.exclusive():
            cl.enqueue_fill_buffer(self.queue, block.storage.buffer, np.zeros(4, np.uint8), 0, nbytes)
        return block

    def upload(self, array: Array) -> Block:
        block = self.allocate(array.nbytes)
        if array.size:
            with self.exclusive():
                cl.enqueue_copy(self.queue, block.storage.buffer, array)
        return block

    def download(self, block: Block, shape: Shape, dtype: DType) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            with self.exclusive():
                cl.enqueue_copy(self.queue, array, block.storage.buffer, src_offset=block.offset)
        return array

    def finish(self) -> None:
        with self.exclusive():
            self.queue.finish()

    def empty(self, shape: Shape, dtype: DType) -> pyopencl.array.Array:
        array: pyopencl.array.Array = pyopencl.array.empty_like(self._template(shape, dtype))
        return array

    def array(self, contents: Array) -> pyopencl.array.Array:
        """A new array for a caller to keep, with the contents of a C-ordered one."""
        self._require_room(contents.nbytes)
        array = self.empty(contents.shape, contents.dtype)
        if contents.size:
            array.set(contents)
        return array

    def _from_pool(self, nbytes: int) -> pyopencl.tools.PooledBuffer:
        """The pool keeps dropped arrays by their size. When it has to grow, it does not keep more than is in use."""
        with self.exclusive():
            pool, before = self._pool, self._pool.managed_bytes
            buffer = pool.allocate(nbytes)
            if pool.managed_bytes > max(before, 2 * pool.active_bytes + _SPARE_BYTES):
                pool.free_held()
            return buffer

    def _describe(self, shape: Shape, dtype: DType) -> pyopencl.array.Array:
        """An array without memory. Making another like it skips checks that cost as much as several launches."""
        return self._array_type(self.queue, shape, dtype, allocator=self._from_pool, data=object())

    def holds(self, array: object) -> bool:
        """Only on this queue is an array safe from being written before the kernels have read it."""
        return (
            isinstance(array, pyopencl.array.Array)
            and array.queue == self.queue
            and isinstance(array.base_data, cl.MemoryObjectHolder)
            and array.flags.c_contiguous
            and array.offset % (4 * array.dtype.itemsize) == 0
        )

    def block_of(self, array: Any) -> Block:
        if array.events:
            with self.exclusive():
                complete = cl.command_execution_status.COMPLETE
                if any(event.command_execution_status != complete for event in array.events):
                    cl.enqueue_barrier(self.queue, wait_for=array.events)
                else:
                    array.finish()  # which forgets them
        return Block(Memory(array.base_data), array.offset)
