import os

import pytest

from anyconv.backends.cpu import host_engine, instruction_sets
from anyconv.backends.cpu.machine import usable_cores
from anyconv.errors import Error


def test_the_environment_sets_the_defaults(monkeypatch):
    monkeypatch.setenv("ANYCONV_THREADS", "5")
    monkeypatch.setenv("ANYCONV_MAX_ISA", "generic")
    assert host_engine() is host_engine(threads=5, isa="generic")
    assert host_engine(threads=2).identity.endswith("generic, 2 threads")


def test_a_limit_that_the_machine_does_not_reach_gives_the_best_below_it(monkeypatch):
    monkeypatch.setenv("ANYCONV_MAX_ISA", "avx512")
    best = next(name for name in ("avx512", "avx2", "generic") if name in instruction_sets())
    assert host_engine() is host_engine(isa=best)


@pytest.mark.parametrize(
    ("name", "value"), [("ANYCONV_THREADS", "0"), ("ANYCONV_THREADS", "all"), ("ANYCONV_MAX_ISA", "sse")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(Error, match=f'{name} must be .*, got "{value}"'):
        host_engine()


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"threads": True}, {"threads": 10**6}, {"isa": "mmx"}]
)
def test_a_bad_argument_is_refused(options):
    with pytest.raises(Error, match=str(*options.values())):
        host_engine(**options)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100",
                "sys/fs/cgroup/a/cpu.max": "250 100",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/a\n4:cpu,cpuacct:/a",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)
def test_default_threads_follow_the_affinity_the_quota_and_the_real_cores(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
