"""Data loading: the forms in which `fit` and `evaluate` take data, as one stream of (x, y) batches."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import chain, islice, pairwise, repeat, tee
from typing import Any, NamedTuple

import numpy as np

from ..data.augmentation import Draw, draws
from ..data.dataset import Dataset, Normalization
from ..data.formats import opencv, pillow
from ..data.loader import Loader, Pair, Workers, seed_worker
from ..errors import DeviceError, ModelError, ShapeError
from ..graph import HOST, INT, Array
from ..graph.arrays import numbers
from ..layers.base.ports import Signature
from ..system.portability import usable_processors
from ..system.worker_process import CAN_FORK
from . import fingerprint
from .data_parallel.collectives import Shard
from .data_parallel.ranks import ALONE, Ranks
from .fingerprint import Fingerprint

_LocatedShard = tuple[slice, Shard]  # with its rows in the whole data

_LONE = Shard(ALONE, range(1), 1, is_idle=False)  # a batch of one sample
_QUICK_BYTES = 1 << 20  # up to here, gathering a batch costs less than waking a thread to do it
_FILES_PER_PROCESS = 64  # fewer do not pay for starting one
_MOST_THREADS = 4  # that decode side by side before the GIL holds them up
_FORMS = (
    "Data is x and y (as `validation`, the tuple of them), an ac.data set, an object with __len__ and __getitem__ that "
    "gives (x, y) samples, or an iterable of (x, y) batches such as a DataLoader."
)


def several(data: object) -> Sequence[Any]:
    """`x` or `y` as a sequence of arrays: a tuple is several, and anything else is one."""
    return () if data is None else data if isinstance(data, tuple) else (data,)


class Batch(NamedTuple):
    """This rank's rows."""

    x: tuple[Array, ...]
    y: tuple[Array, ...]
    shard: Shard
    normalization: Normalization | None = None  # if x is pixels, with the channels last, for the device to convert


class Batching(NamedTuple):
    """How one call of `fit` or `evaluate` wants its data."""

    size: int
    signature: Signature
    num_workers: int | None = None
    threads: int | None = None  # the session's, which under MPI is this rank's share of the cores
    is_on_host: bool = False  # where a step would convert bytes on one thread, so that the loader had better
    drop_last: bool = False

    def used(self, samples: int, what: str) -> int:
        """Of an epoch's samples."""
        if not samples:
            raise ShapeError(f"There are no samples in {what}.")
        if self.drop_last and samples < self.size:
            raise ShapeError(f"`drop_last` leaves nothing of {what}: {samples:,} samples in batches of {self.size:,}.")
        return samples - samples % self.size * self.drop_last

    def workers(self, default: Workers) -> Workers:
        """The user's code gets only one thread, where it cannot have processes."""
        count = self.num_workers
        return default if count is None else Workers(count if CAN_FORK else min(count, default.number), CAN_FORK)


def _shard(ranks: Ranks, start: int, samples: int) -> _LocatedShard:
    """Shards a batch over the ranks in consecutive rows, as evenly as possible."""
    busy = min(ranks.size, samples)
    rank = ranks.rank % busy
    rows = range(samples * rank // busy, samples * (rank + 1) // busy)
    return slice(start + rows.start, start + rows.stop), Shard(ranks, rows, samples, is_idle=ranks.rank >= busy)


class Batches(ABC):
    count: int | None  # batches in an epoch, if that is known

    @abstractmethod
    def epoch(self, ranks: Ranks, random: np.random.Generator | None = None, shuffle: bool = False) -> Iterator[Batch]:
        """Only training passes `random`."""

    def fingerprint(self) -> Fingerprint:
        return {}

    def avoid_lone_sample(self, can_train_on: Callable[[Batch], bool]) -> None:  # noqa: B027
        """If the last batch has one sample, and that is too few, it joins the batch before."""

    def close(self) -> None:  # noqa: B027
        """Ends its worker processes."""


def _pair(x: Any, y: Any, signature: Signature, what: str) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    inputs = tuple(numbers(array, f"x in {what}") for array in signature.ordered(several(x)))
    return inputs, tuple(numbers(array, f"y in {what}") for array in several(y))


def _sample_count(arrays: tuple[Array, ...], what: str) -> int:
    if not arrays or any(not array.shape or len(array) != len(arrays[0]) for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ShapeError(f"In {what}, x and y must have the same number of samples on their first axis; got {shapes}.")
    if not len(arrays[0]):
        raise ShapeError(f"There are no samples in {what}.")
    return len(arrays[0])


def require_same_on_all(ranks: Ranks, own: Fingerprint, what: str) -> None:
    """PyTorch's habit is a subset of the data for each rank, and here most of each would go unused."""
    first, *others = ranks.gather(what, own)
    for rank, other in enumerate(others, 1):
        if parts := fingerprint.difference(first, other):
            raise ModelError(
                f"Between ranks 0 and {rank}, {what} differs in {parts}. Each rank uses only its shard of a batch, so "
                "give them all the whole data in one order: no DistributedSampler, and one seed for whatever is random."
            )


class _Indexed(Batches):
    """Samples that are batched here."""

    def __init__(self, samples: int, batching: Batching, what: str) -> None:
        self._samples, self._used, self._size = samples, batching.used(samples, what), batching.size
        self.count = -(-self._used // batching.size)

    def avoid_lone_sample(self, can_train_on: Callable[[Batch], bool]) -> None:
        if self._used > self._size and self._used % self._size == 1:
            first = next(self.epoch(ALONE, np.random.default_rng(0)))
            if not can_train_on(Batch(*_taken(first.x, first.y, slice(1)), _LONE, first.normalization)):
                self.count = self._used // self._size

    def _shards(self, ranks: Ranks) -> Iterator[_LocatedShard]:
        """The last batch takes all that is left."""
        bounds = chain(islice(range(0, self._used, self._size), self.count), [self._used])
        return (_shard(ranks, start, end - start) for start, end in pairwise(bounds))

    def _order(self, random: np.random.Generator | None, shuffle: bool) -> Array:
        return random.permutation(self._samples) if random and shuffle else np.arange(self._samples)

    def _loaded(self, loader: Loader, ranks: Ranks, keys: Callable[[slice], Any]) -> Iterator[Batch]:
        """`keys` gives the loader's for some places in the epoch."""
        places, shards = tee(self._shards(ranks))
        pairs = loader.batches((keys(rows) for rows, _ in places), -(-min(self._size, self._used) // ranks.size))
        return (Batch(x, y, shard) for (x, y), (_, shard) in zip(pairs, shards, strict=True))


class _Arrays(_Indexed):
    def __init__(self, x: Any, y: Any, batching: Batching, what: str) -> None:
        (self._x, self._y), self._what = _pair(x, y, batching.signature, what), what
        super().__init__(_sample_count(self._x + self._y, what), batching, what)

    def fingerprint(self) -> Fingerprint:
        return fingerprint.of_arrays(self._x, self._y)

    def epoch(self, ranks: Ranks, random: np.random.Generator | None = None, shuffle: bool = False) -> Iterator[Batch]:
        if random is None or not shuffle:
            return (Batch(*_taken(self._x, self._y, rows), s) for rows, s in self._shards(ranks))
        # A broadcast or mapped array may be far larger than the memory.
        gathered = sum(array[: self._size].nbytes for array in self._x + self._y) // ranks.size
        if (needed := gathered + self._samples * INT.itemsize) > HOST.capacity:
            raise DeviceError(
                f"Shuffling {self._what}, {self._samples:,} samples in batches of {self._size:,}, needs {needed:,} "
                f"bytes, and the host has {HOST.capacity:,}."
            )
        loader = Loader(partial(_taken, self._x, self._y), Workers(int(gathered > _QUICK_BYTES)))
        return self._loaded(loader, ranks, self._order(random, shuffle).__getitem__)


def _taken(x: tuple[Array, ...], y: tuple[Array, ...], rows: Any) -> Pair:
    return tuple(array[rows] for array in x), tuple(array[rows] for array in y)


class _Images(_Indexed):
    """An `ac.data` set, or the `chosen` samples of one."""

    def __init__(self, dataset: Dataset, chosen: Array | None, batching: Batching, what: str) -> None:
        super().__init__(len(dataset if chosen is None else chosen), batching, what)
        self._chosen = chosen
        workers = batching.workers(_workers(dataset, batching))
        if workers.are_processes and not dataset._is_quick:  # imported once, and not by each
            pillow()
            opencv()
        self._dataset, self._loader = dataset, Loader(dataset._for_epochs()._load, workers, batching.is_on_host)
        ports = batching.signature.ports
        self._takes_floats = not ports or ports[0].dtype is None or ports[0].dtype.kind == "f"

    def fingerprint(self) -> Fingerprint:
        subset = {} if self._chosen is None else {"subset": fingerprint.of_targets([self._chosen])}
        return fingerprint.of_dataset(self._dataset) | subset

    def close(self) -> None:
        self._loader.close()

    def epoch(self, ranks: Ranks, random: np.random.Generator | None = None, shuffle: bool = False) -> Iterator[Batch]:
        order, normalization = self._order(random, shuffle), self._dataset._normalization
        order = order if self._chosen is None else self._chosen[order]
        # Drawn for the whole epoch, so that an image's crop does not depend on the rank or the worker that gets it.
        drawn = draws(random, self._samples) if random else None

        def keys(rows: slice) -> list[tuple[int, Draw | None]]:
            own = repeat(None) if drawn is None else map(Draw._make, drawn[rows].tolist())
            return list(zip(order[rows].tolist(), own, strict=False))

        for batch in self._loaded(self._loader, ranks, keys):
            if self._takes_floats:
                yield batch._replace(normalization=normalization)
            else:
                yield batch._replace(x=(normalization(batch.x[0]),))


def _workers(dataset: Dataset, batching: Batching) -> Workers:
    if dataset._is_quick:
        return Workers(1)
    cores = batching.threads or usable_processors()
    processes = min(cores, len(dataset) // _FILES_PER_PROCESS)
    if dataset._transform is not None:  # it may not be thread-safe, and only a process can seed it
        return Workers(max(1, processes), True) if CAN_FORK else Workers(1)
    return Workers(processes, True) if CAN_FORK and processes >= min(cores, _MOST_THREADS) else Workers(cores)


class _Samples(_Indexed):
    """The user's map-style data set. It may hold an open file, so unless asked, one thread reads it."""

    def __init__(self, source: Any, batching: Batching, what: str) -> None:
        super().__init__(len(source), batching, what)
        self._loader = Loader(partial(_collated, source, batching.signature, what), batching.workers(Workers(1)))

    def fingerprint(self) -> Fingerprint:
        return fingerprint.of_length(self._samples)

    def close(self) -> None:
        self._loader.close()

    def epoch(self, ranks: Ranks, random: np.random.Generator | None = None, shuffle: bool = False) -> Iterator[Batch]:
        order = self._order(random, shuffle)
        seeds = random.integers(1 << 63, size=self._samples) if random else order
        return self._loaded(self._loader, ranks, lambda rows: np.column_stack([order[rows], seeds[rows]]).tolist())


def _collated(source: Any, signature: Signature, what: str, keys: Sequence[Sequence[int]]) -> Pair:
    pairs: list[Pair] = []
    for index, seed in keys:
        seed_worker(seed)
        sample, name = source[index], f"sample {index} of {what}"
        if not isinstance(sample, (tuple, list)) or len(sample) != 2:
            raise ShapeError(f"Each sample of {what} must be (x, y), got {type(sample).__name__}. {_FORMS}")
        if hasattr(sample[0], "getbands"):
            raise ShapeError(f"x in {name} is a Pillow image. Make it an array of (channels, height, width).")
        x, y = _pair(sample[0], sample[1], signature, name)
        pairs.append((tuple(map(np.array, x)), tuple(map(np.array, y))))  # copies, since it may reuse a buffer
        first, own = ([[array.shape for array in half] for half in pair] for pair in (pairs[0], pairs[-1]))
        if own != first:
            raise ShapeError(f"x and y in {name} have the shapes {own}, but another in its batch has {first}.")
    x, y = (tuple(map(np.stack, zip(*half, strict=True))) for half in zip(*pairs, strict=True))
    return x, y


class _Stream(Batches):
    """Batches that the caller makes, and shuffles or not."""

    def __init__(self, source: Iterable[Any], what: str, signature: Signature) -> None:
        self._source, self._what, self._signature, self._epochs = source, what, signature, 0
        try:
            self.count = len(source) if isinstance(source, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.count = None
        self._length = self.count  # before two batches are joined
        self._can_train_on: Callable[[Batch], bool] | None = None

    def avoid_lone_sample(self, can_train_on: Callable[[Batch], bool]) -> None:
        self._can_train_on = can_train_on

    def epoch(self, ranks: Ranks, random: np.random.Generator | None = None, shuffle: bool = False) -> Iterator[Batch]:
        pairs = self._pairs(ranks)
        if self._can_train_on and self._length and self._length > 1:
            pairs = chain(islice(pairs, self._length - 2), self._ending(pairs, self._can_train_on), pairs)
        for x, y in pairs:
            rows, shard = _shard(ranks, 0, len(x[0]))
            yield Batch(*_taken(x, y, rows), shard)

    def _ending(self, pairs: Iterator[Pair], can_train_on: Callable[[Batch], bool]) -> Iterator[Pair]:
        """The last two batches, or one of both. They are copied, since the source may fill the same arrays again."""
        ending = [(tuple(map(np.array, x)), tuple(map(np.array, y))) for x, y in islice(pairs, 2)]
        if len(ending) == 2 and len(ending[1][0][0]) == 1:
            first, last = ([array.shape[1:] for array in x + y] for x, y in ending)
            if first == last and not can_train_on(Batch(*ending[1], _LONE)):
                x, y = (tuple(map(np.concatenate, zip(*half, strict=True))) for half in zip(*ending, strict=True))
                ending, self.count = [(x, y)], self._length and self._length - 1
        yield from ending

    def _pairs(self, ranks: Ranks) -> Iterator[Pair]:
        is_empty = True
        for batch in self._source:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                raise ShapeError(f"Each batch of {self._what} must be (x, y), got {type(batch).__name__}. {_FORMS}")
            x, y = (tuple(half) if is_list_of_arrays(half) else half for half in batch)
            x, y = _pair(x, y, self._signature, self._what)
            if ranks.size > 1:  # the inputs may differ by each rank's random augmentation
                require_same_on_all(ranks, {"labels": fingerprint.of_targets(y)}, f"a batch of {self._what}")
            is_empty = False
            _sample_count(x + y, f"a batch of {self._what}")
            yield x, y
        if is_empty and self._epochs:
            raise ShapeError(
                f"There are no batches left in {self._what} after epoch {self._epochs}. A generator can be read only "
                "once: pass a list, a DataLoader, or another object that starts again each time it is iterated."
            )
        if is_empty:
            raise ShapeError(f"There are no batches in {self._what}.")
        self._epochs += 1


def is_list_of_arrays(value: object) -> bool:
    """A DataLoader turns a tuple of arrays into a list."""
    return isinstance(value, list) and all(getattr(item, "ndim", 0) for item in value)


def _is_one_value(data: object) -> bool:
    return hasattr(data, "__array__") or hasattr(data, "__dlpack__") or isinstance(data, (str, bytes, Mapping))


def is_map_style(data: Any) -> bool:
    """What can also be iterated is batches, unless its first target is one label, which no batch's is."""
    if _is_one_value(data) or not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        return False
    if not isinstance(data, Iterable):
        return True
    try:
        first = data[0]
    except (LookupError, NotImplementedError, TypeError):  # as PyTorch's IterableDataset does
        return False
    is_pair = isinstance(first, (tuple, list)) and len(first) == 2
    return is_pair and (np.isscalar(first[1]) or getattr(first[1], "ndim", None) == 0)


def _unwrapped(data: Any) -> tuple[Any, Array | None]:
    """The set behind PyTorch's `Subset` or `random_split`, and its indices. Indexing one of ours does not augment."""
    if type(data) is not getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        return data, None
    inner, chosen = _unwrapped(data.dataset)
    return inner, (np.arange(len(inner)) if chosen is None else chosen)[np.asarray(data.indices, INT)]


def batches(x: Any, y: Any, batching: Batching, what: str) -> Batches:
    dataset, chosen = _unwrapped(x)
    if isinstance(dataset, Dataset):
        if y is not None:
            raise ShapeError(f"{type(x).__name__} has its own labels, so {what} takes no y.")
        return _Images(dataset, chosen, batching, what)
    if y is not None:
        return _Arrays(x, y, batching, what)
    if is_map_style(x):
        return _Samples(x, batching, what)
    if _is_one_value(x) or not isinstance(x, Iterable):
        raise ShapeError(f"There are no targets for {what}, a {type(x).__name__}. {_FORMS}")
    if batching.drop_last:
        raise ModelError(f"`drop_last` cannot apply to {what}, which comes in batches. Pass it to the DataLoader.")
    return _Stream(x, what, batching.signature)


def validation_batches(validation: Any, batching: Batching) -> Batches | None:
    if validation is None:
        return None
    x, y = validation if isinstance(validation, tuple) and len(validation) == 2 else (validation, None)
    return batches(x, y, batching._replace(drop_last=False), "the validation data")
