"""What a process holds and does, as Linux tells it."""

import gc
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import anyconv as ac
from service.chores import LOSS, convnet, data_set, session_of

MOST_BYTES = 4 << 20  # of growth
MOST_OBJECTS = 500  # half of what a leak of one each time would give in the shortest chore


class Holdings(NamedTuple):
    resident_bytes: int
    peak_bytes: int
    threads: int
    open_files: int
    objects: int  # blocks of Python's allocator, which show a leak far too small for the resident size


def holdings():
    time.sleep(0.02)  # a thread that has been joined may not be quite gone
    status = Path("/proc/self/status").read_text()
    resident, peak = (1024 * int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("VmRSS", "VmHWM"))
    gc.collect()  # only now, since a service does not ask for it
    sys._clear_type_cache()
    threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    return Holdings(resident, peak, threads, files, sys.getallocatedblocks())


def growth(set_up, warm_up, count, folder):
    """Of the holdings, from the end of the warm-up until the chore has been done `count` more times."""
    do = set_up(folder)
    for n in range(warm_up):
        do(n)
    before = holdings()
    for n in range(warm_up, warm_up + count):
        do(n)
    return Holdings(*(late - early for early, late in zip(before, holdings(), strict=True)))


def _switches():
    others = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
    statuses = "".join((task / "status").read_text() for task in others)
    return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", statuses)))


def idle_cost(seconds, folder):
    """Of a session that has run and trained: the process's CPU seconds, and how often one of its threads wakes."""
    session = session_of(convnet(64), threads=2)
    session.run(np.ones((8, 1, 64, 64)))
    session.fit(data_set(folder), loss=LOSS, optimizer=ac.optim.SGD())
    time.sleep(0.2)
    switches, start = _switches(), time.process_time()
    time.sleep(seconds)
    return time.process_time() - start, _switches() - switches
