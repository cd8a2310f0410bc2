"""The memory of one OpenCL device, and the queue whose order makes it safe to reuse."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ..._native import Kernel
from ...errors import DeviceError
from ...graph import Array, Block, DType, Shape, Space
from .context import DeviceContext
from .driver import driver_calls, is_forked, keep_in_children
from .limits import Limits

_serials = itertools.count()


class Memory:
    """A Block's storage. The serial lets a kernel remember which buffer it points at without keeping that alive."""

    __slots__ = ("buffer", "serial", "token")

    def __init__(self, buffer: cl.Buffer, token: object = None) -> None:
        self.buffer, self.serial, self.token = buffer, next(_serials), token


def _array_type(space: OpenCLSpace) -> type[pyopencl.array.Array]:
    """An output's `get` is a call into the driver too, made by a caller who does not have the lock."""

    class Output(pyopencl.array.Array):
        def get(self, *arguments: Any, **options: Any) -> Any:
            with space.exclusive():
                return super().get(*arguments, **options)

    return Output


class OpenCLSpace(Space):
    """Everything that touches these blocks goes through `queue`, in order. So none needs an event of its own."""

    alignment = 256  # whole cache lines; kernels need only that of a vector

    def __init__(self, context: DeviceContext, device: cl.Device, limits: Limits, name: str) -> None:
        self.name, self.capacity, self.largest_block = name, limits.capacity, limits.largest_block
        self.context = context.context
        self.queue = context.queues[device].compute
        self._lock = threading.RLock()
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.queue))
        self._array_type = _array_type(self)
        self._template = functools.lru_cache(maxsize=64)(self._describe)
        self._held: dict[int, Sequence[cl.Buffer | Kernel]] = {}
        self._dropped: deque[cl.Buffer | Kernel] = deque()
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

    def _release(self) -> None:
        """A finalizer must not wait. Whoever has the lock comes here on leaving it."""
        if is_forked() or not self._lock.acquire(blocking=False):
            return
        try:
            while self._dropped:
                self._dropped.pop().release()
        finally:
            self._lock.release()

    def allocate(self, nbytes: int) -> Block:
        if nbytes > self.largest_block:
            raise DeviceError(
                f"{self.name} cannot allocate {nbytes:,} bytes at once; its limit is {self.largest_block:,}. Use a "
                'smaller batch, or devices="cpu".'
            )
        with self.exclusive():
            self._pool.free_held()  # outputs that were dropped; a run that repeats allocates nothing here
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 4))
            # Drivers allocate at the first use. Let that be now, so that a lack of memory shows here.
            cl.enqueue_migrate_mem_objects(self.queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        return Block(Memory(buffer, self.hold([buffer])))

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
        with self.exclusive():
            array: pyopencl.array.Array = pyopencl.array.empty_like(self._template(shape, dtype))
        return array

    def _describe(self, shape: Shape, dtype: DType) -> pyopencl.array.Array:
        """An array without memory. Making another like it skips checks that cost as much as several launches."""
        return self._array_type(self.queue, shape, dtype, allocator=self._pool, data=object())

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
