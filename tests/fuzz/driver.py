"""Runs a target's cases in a child process, under caps on memory and time, and outlives what happens to them.

A target is a module in `targets/`, or any other whose dotted name is given. It has:

    case(rng, folder)   makes one input from a NumPy generator, in an empty folder, and gives it to anyconv
    SLICE               how many seeds pytest runs

A case may return or raise an `ac.Error`. Any other exception, a failed assertion too, is a fault; so are a crash and a
hang. Time is CPU time, so that a busy machine does the same work.
"""

import faulthandler
import multiprocessing
import os
import re
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from pathlib import Path

import numpy as np

import anyconv as ac

TARGETS = sorted(path.stem for path in (Path(__file__).parent / "targets").glob("*.py"))


@dataclass(frozen=True)
class Caps:
    memory_bytes: int = 4 << 30
    case_seconds: float = 20
    silent_seconds: int = 300  # a deadlock takes no CPU time


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)  # "result", "error" and "fault"
    faults: dict = field(default_factory=dict)  # by where they arose: the first one's report, and all their seeds
    seconds: float = 0.0
    slowest: tuple = (0.0, None)  # seconds, and the seed

    def add(self, seed, outcome, seconds, place=None, report=None):
        self.outcomes[outcome] += 1
        self.seconds += seconds
        self.slowest = max(self.slowest, (seconds, seed), key=lambda pair: pair[0])
        if outcome == "fault":
            self.faults.setdefault(place, (report, []))[1].append(seed)


def load(name):
    return import_module(f"fuzz.targets.{name}" if name in TARGETS else name)


def run_case(target, seed, folder):
    """Returns "result" or "error". A fault is raised."""
    ac.seed(seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            target.case(np.random.default_rng(seed), Path(folder))
    except ac.Error:
        return "error"
    return "result"


def _place(error):
    """The innermost line of ours: what a library raises is the fault of the line that called it."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if {"anyconv", "fuzz"} & set(Path(frame.filename).parts[-5:])]
    return f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}"


def _work(name, first_seed, caps, scratch, pipe):
    os.environ["ANYCONV_CACHE_DIR"] = str(scratch / "cache")
    resource.setrlimit(resource.RLIMIT_DATA, (caps.memory_bytes, caps.memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    stack = (scratch / "stack").open("w")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGPROF, stack, chain=True)  # and then it kills, in native code too
    target = load(name)
    pipe.send("ready")
    for seed in count(first_seed):
        start, fault = time.process_time(), ()
        signal.setitimer(signal.ITIMER_PROF, caps.case_seconds)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                outcome = run_case(target, seed, folder)
            except BaseException as error:  # a panic in a Rust library is no Exception
                outcome, fault = "fault", (_place(error), traceback.format_exc(limit=-8))
        pipe.send((seed, outcome, time.process_time() - start, *fault))


def _receive(pipe, child, caps):
    """None once the child is dead. Waits are counted, not timed, so that a suspended run is not taken for a hang."""
    if not any(pipe.poll(1) for _ in range(caps.silent_seconds)):
        os.kill(child.pid, signal.SIGPROF)
    try:
        return pipe.recv()
    except EOFError:
        child.join()
        return None


def _death(child, caps, scratch):
    stack = (scratch / "stack").read_text()
    line = re.search(r'([^/"]+)", line (\d+)', stack.rpartition("Current thread")[2])
    is_hang = child.exitcode == -signal.SIGPROF
    kind = "hang" if is_hang else f"crash ({child.exitcode})"
    return caps.case_seconds if is_hang else 0.0, f"{kind} at {':'.join(line.groups()) if line else '?'}", stack


def fuzz(name, seconds, *, first_seed=0, cases=float("inf"), caps=Caps()):
    """Runs seeds in order until `seconds` or `cases` are spent."""
    tally, context = Tally(), multiprocessing.get_context("spawn")  # OpenCL does not survive a fork

    def is_done():
        return tally.seconds >= seconds or tally.outcomes.total() >= cases

    while not is_done():
        with tempfile.TemporaryDirectory(prefix="anyconv-fuzz-") as folder:
            scratch, (pipe, far_end) = Path(folder), context.Pipe(duplex=False)
            child = context.Process(
                target=_work, args=(name, first_seed + tally.outcomes.total(), caps, scratch, far_end), daemon=True
            )
            child.start()
            far_end.close()
            try:
                if _receive(pipe, child, caps) is None:
                    raise RuntimeError(f'The target "{name}" cannot be imported.')
                while not is_done() and (message := _receive(pipe, child, caps)):
                    tally.add(*message)
                if not is_done():
                    tally.add(first_seed + tally.outcomes.total(), "fault", *_death(child, caps, scratch))
            finally:
                child.kill()
                child.join()
    return tally
