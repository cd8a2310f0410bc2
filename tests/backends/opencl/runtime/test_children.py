"""Child processes: which device they take, and that none is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from anyconv.backends.opencl.runtime import children
from anyconv.backends.opencl.runtime.children import run_children


@pytest.fixture
def hanging(monkeypatch):
    """Children hang, and save themselves the imports. Gives those that have started."""
    started, start = [], subprocess.Popen

    def recording(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(children, "_PROGRAM", "import time; time.sleep(60)")
    monkeypatch.setattr(subprocess, "Popen", recording)
    return started


def test_children_that_hang_are_ended(hardware, hanging):
    assert [ending.status for ending in run_children(print, hardware, [()] * 5, 0.05)] == [None] * 5
    assert [child.returncode is not None for child in hanging] == [True] * 5


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_an_interrupt_that_reaches_only_the_parent_ends_all_children(hardware, hanging):
    def interrupt():
        while len(hanging) < 3:
            time.sleep(0.01)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_children(print, hardware, [()] * 3, 100)
    assert [child.returncode for child in hanging] == [-signal.SIGKILL] * 3


def test_a_child_ends_once_its_parent_is_gone():
    command = [sys.executable, "-c", children._PROGRAM, *sys.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.read(1)
        child.stdout.close()  # as the parent's death does. The child is still waiting for its job.
        assert child.wait(60) == 1


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", "/opt/editor"), ("executable", None)])
def test_an_application_is_not_started_in_place_of_python(hardware, hanging, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.raises(OSError, match="no Python interpreter"):
        run_children(print, hardware, [()], 1)
    assert not hanging


def test_a_child_takes_its_parents_device_among_equal_ones(monkeypatch):
    monkeypatch.setattr(children, "list_devices", lambda: ["other 0", "gpu 1", "gpu 2"])
    monkeypatch.setattr(children, "describe", lambda device: device.split()[0])
    monkeypatch.setattr(children, "most_children", lambda device: 1)
    fakes = "c.list_devices = lambda: ['other 0', 'gpu 1', 'gpu 2']; c.describe = lambda device: device.split()[0]"
    monkeypatch.setattr(children, "_PROGRAM", f"import {children.__name__} as c; {fakes}; c.serve()")
    (ending,) = run_children(print, "gpu 2", [()], 60)
    assert (ending.output.split(), ending.status) == ([b"gpu", b"2"], 0)
