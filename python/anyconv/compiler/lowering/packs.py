"""Fewer packing steps in a run, such as the 16-bit copies of weights that are being trained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...backends import Buffer, Engine, Step
from ...runtime.entry import Entry

_OPEN_BATCHES = 8


def share_packs(entries: Sequence[Entry]) -> list[Entry]:
    """Common subexpression elimination: all passes read the first copy, which lives that much longer."""
    writers = Counter(view.buffer for entry in entries for view in entry.step.writes)
    readers: dict[Buffer, set[Engine]] = {}  # a loop's step, which has an engine of its own, is bound to its buffers
    for entry in entries:
        for view in entry.step.reads:
            readers.setdefault(view.buffer, set()).add(entry.engine)

    packed: dict[Hashable, Buffer] = {}
    renamed: dict[Buffer, Buffer] = {}
    kept = []
    for entry in entries:
        kernel, reads, writes = entry.step
        if any(view.buffer in renamed for view in reads):
            reads = tuple(view._replace(buffer=renamed.get(view.buffer, view.buffer)) for view in reads)
            entry = replace(entry, step=Step(kernel, reads, writes))
        if entry.row.op == "pack" and len(writes) == 1:
            result = writes[0].buffer
            if writers[result] == 1 and readers.get(result) == {entry.engine}:
                first = packed.setdefault((entry.engine, kernel, reads, writes[0][1:], result.nbytes), result)
                if first is not result:
                    renamed[result] = first
                    continue
        kept.append(entry)
    return kept


def batch_packs(entries: Sequence[Entry]) -> list[Entry]:
    """One that waits for no other step joins an earlier such one, if its engine can run them as one launch."""
    writers = Counter(view.buffer for entry in entries for view in entry.step.writes)
    batches: list[int] = []
    kept: list[Entry] = []
    for entry in entries:
        _, reads, writes = entry.step
        is_free = not any(writers[view.buffer] for view in reads) and all(writers[view.buffer] == 1 for view in writes)
        if entry.row.op != "pack" or not is_free:
            kept.append(entry)
            continue
        for index in batches[-_OPEN_BATCHES:]:
            if kept[index].engine is entry.engine and (step := entry.engine.merge(kept[index].step, entry.step)):
                kept[index] = replace(kept[index], step=step)
                break
        else:
            batches.append(len(kept))
            kept.append(entry)
    return kept
