"""The data loader: workers prepare chunks of several batches ahead, and the chunks are joined in order.

Threads alone do not scale. A photo needs about a tenth of its time under the GIL, so a few of them saturate it, and the
step's own thread then queues behind them at each of its calls. So each loader thread only waits for a worker process,
and copies its chunk into place.
"""

from __future__ import annotations

import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from ..graph import FLOAT, Array
from ..system.thread_pool import background
from ..system.worker_process import WorkerProcess, is_worker

Pair = tuple[tuple[Array, ...], tuple[Array, ...]]  # inputs and targets, with the samples on their first axes
Load = Callable[[Sequence[Any]], Pair]  # from a key for each sample

_CHUNK = 16  # samples: enough to pay for a round trip, and few enough that all workers share the first batch
_LARGEST_KEPT_BYTES = 31 << 20
_BATCHES_AHEAD, _CHUNKS_AHEAD = 3, 4  # at least; the latter for each worker


class Workers(NamedTuple):
    number: int  # with 0, the caller loads each batch when it needs it
    are_processes: bool = False


def seed_worker(seed: int) -> None:
    """Seeds the global generators that the user's code may draw from, but only in a worker: those are its own."""
    if is_worker():
        random.seed(seed)
        np.random.seed(seed % (1 << 32))
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)


def _start_worker() -> None:
    # Once glibc has freed a block this large, it keeps smaller ones. Else page faults would be a tenth of the time.
    np.empty(_LARGEST_KEPT_BYTES, np.uint8)
    # A child lacks the threads of its parent's pools, and the other workers have the other cores.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


class _Batch:
    """Its arrays are allocated by the first chunk to arrive."""

    def __init__(self, keys: Sequence[Any], widens: bool) -> None:
        self.keys, self.chunks, self._widens = keys, list[Future[None]](), widens
        self.pair: Pair = (), ()
        self.is_uniform = True  # whether all chunks have the same shapes and types
        self._form: object = None
        self._lock = threading.Lock()

    def place(self, rows: slice, chunk: Pair) -> None:
        form = [[(array.shape[1:], array.dtype) for array in half] for half in chunk]
        form[0] = [(shape, FLOAT if self._widens else dtype) for shape, dtype in form[0]]
        with self._lock:
            if self._form is None:
                x, y = (tuple(np.empty((len(self.keys), *shape), dtype) for shape, dtype in half) for half in form)
                self._form, self.pair = form, (x, y)
        if form != self._form:
            self.is_uniform = False
            return
        for whole, part in zip(chain(*self.pair), chain(*chunk), strict=True):
            whole[rows] = part


class Loader:
    """Its processes start with the first batch, and last until `close`."""

    def __init__(self, load: Load, workers: Workers, widens: bool = False) -> None:
        """If it `widens`, its threads make the inputs float32 as they copy them."""
        self._load, self._workers, self._widens = load, workers, widens
        self._processes: list[WorkerProcess[Sequence[Any], Pair]] = []
        self._idle: queue.SimpleQueue[Load] = queue.SimpleQueue()

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()

    def batches(self, keys: Iterable[Sequence[Any]], batch_size: int) -> Iterator[Pair]:
        """One for each list of keys."""
        count, are_processes = self._workers
        if not count:
            yield from map(self._load, keys)
            return
        while are_processes and len(self._processes) < count:
            self._processes.append(WorkerProcess(self._load, _start_worker))
            self._idle.put(self._processes[-1])
        chunk = batch_size if count == 1 else min(batch_size, _CHUNK if are_processes else 1)
        started = (self._start(each, chunk) for each in keys)
        pending = deque(islice(started, max(_BATCHES_AHEAD, -(-_CHUNKS_AHEAD * count * chunk // batch_size))))
        try:
            while pending:
                pair = self._finish(pending[0])
                pending.popleft()
                pending.extend(islice(started, 1))
                yield pair
        finally:
            for future in chain.from_iterable(batch.chunks for batch in pending):
                future.cancel()

    def _start(self, keys: Sequence[Any], chunk: int) -> _Batch:
        batch, threads = _Batch(keys, self._widens), background("loader", self._workers.number)
        for start in range(0, len(keys), chunk):
            batch.chunks.append(threads.submit(partial(self._fill, batch), slice(start, start + chunk)))
        return batch

    def _fill(self, batch: _Batch, rows: slice) -> None:
        load = self._idle.get() if self._workers.are_processes else self._load
        try:
            keys = batch.keys[rows]
            if len(keys) == len(batch.keys) and not (self._workers.are_processes or self._widens):
                batch.pair = load(keys)
            else:
                batch.place(rows, load(keys))
        finally:
            if self._workers.are_processes:
                self._idle.put(load)

    def _finish(self, batch: _Batch) -> Pair:
        for future in batch.chunks:
            future.result()
        # Loaded as one chunk, mixed types are promoted, and mixed shapes are an error that names a sample.
        return batch.pair if batch.is_uniform else self._finish(self._start(batch.keys, len(batch.keys)))
