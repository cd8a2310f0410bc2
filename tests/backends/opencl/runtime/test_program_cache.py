"""The cache of programs, with a driver. tests/system/test_caches.py has what befalls the files of both caches."""

import pytest

from anyconv.backends.opencl.runtime import precompilation, program_cache
from anyconv.backends.opencl.runtime.context import DeviceContext
from anyconv.backends.opencl.runtime.source import Source

UNIFORM = Source.of("opencl/uniform.cl")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiled_by_a_new_context(hardware):
    context = DeviceContext([hardware])
    context.build(hardware, [UNIFORM])
    assert context.programs[hardware, UNIFORM].kernel_names == "uniform"
    return context.compiled


def test_a_damaged_program_never_reaches_the_driver_and_is_compiled_again(hardware, folder, monkeypatch):
    assert compiled_by_a_new_context(hardware) == [UNIFORM]
    (file,) = (folder / "programs").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with monkeypatch.context() as patch:
        patch.delattr(DeviceContext, "from_binary")
        assert compiled_by_a_new_context(hardware) == [UNIFORM]
    assert compiled_by_a_new_context(hardware) == []


def test_a_cache_that_cannot_be_written_is_no_error(hardware, folder):
    folder.touch()
    assert compiled_by_a_new_context(hardware) == [UNIFORM]


def test_children_fill_the_cache_and_one_that_fails_is_no_error(hardware, monkeypatch):
    monkeypatch.setattr(precompilation, "_SERIAL_PLATFORMS", [hardware.platform.name])
    monkeypatch.setattr(precompilation, "_LEAST_SHARE", 1)
    monkeypatch.setattr(precompilation, "usable_processors", lambda: 2)
    context = DeviceContext([hardware])
    precompilation.precompile(context, hardware, [UNIFORM, Source.of("opencl/copy.cl")])  # which lacks its defines
    assert context.compiled == [UNIFORM]
    assert compiled_by_a_new_context(hardware) == []


def test_no_flipped_bit_cut_or_exchange_of_files_goes_unnoticed():
    program_cache.store_binary("other", b"another program")
    program_cache.store_binary("key", b"a program")
    file, other = program_cache._path("key"), program_cache._path("other")
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    cut = [whole[:length] for length in range(len(whole))]
    for damaged in (*flipped, *cut, whole + b"\0", whole.replace(b"program 1", b"program 2"), other.read_bytes()):
        file.write_bytes(damaged)
        assert program_cache.load_binary("key") is None
    file.write_bytes(whole)
    assert program_cache.load_binary("key") == b"a program"
