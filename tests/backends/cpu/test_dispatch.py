import pytest

from anyconv.backends.cpu import host_engine, instruction_sets, native
from anyconv.backends.cpu.isa import choose_int8_gemm, microkernels
from anyconv.errors import Error

X86 = ("amx", "avx512_bf16", "avx512", "avx2", "generic")
INT8_X86 = ("amx", "avx512_vnni", "avx512", "avx_vnni", "avx2", "generic")

# Lanes, and the register tile's rows and columns.
TILES = {"generic": (4, 6, 8), "generic16": (16, 6, 64), "avx2": (8, 6, 16), "avx512": (16, 6, 64), "neon": (4, 6, 16)}


@pytest.mark.parametrize("isa", instruction_sets())
def test_each_instruction_set_has_a_float32_gemm_with_its_own_tile_and_an_extension_adds_bf16(isa):
    gemm, bf16 = microkernels()[isa]
    base = gemm.instruction_set.name
    assert (gemm.name, gemm.operand_type.name, gemm.kr) == (f"{base}_f32", "float32", 1)
    assert (gemm.instruction_set.lanes, gemm.mr, gemm.nr) == TILES[base]
    assert bf16 is None if isa == base else (bf16.name, bf16.operand_type.name, bf16.kr) == (isa, "bfloat16", 2)


def test_the_environment_sets_the_defaults(monkeypatch):
    monkeypatch.setenv("ANYCONV_THREADS", "5")
    monkeypatch.setenv("ANYCONV_MAX_ISA", "generic")
    assert host_engine() is host_engine(threads=5, isa="generic")
    assert host_engine(threads=2).identity.endswith("generic, 2 threads")


@pytest.mark.parametrize("allowed", [*(X86[first:] for first in range(4)), ("neon", "generic")])
def test_a_limit_that_the_machine_does_not_reach_gives_the_best_below_it(monkeypatch, allowed):
    monkeypatch.setenv("ANYCONV_MAX_ISA", allowed[0])
    best = next(name for name in allowed if name in instruction_sets())
    assert host_engine().identity == host_engine(isa=best).identity


@pytest.mark.parametrize("allowed", [INT8_X86[first:] for first in range(len(INT8_X86))])
def test_the_limit_also_caps_the_int8_kernels(monkeypatch, allowed):
    monkeypatch.setenv("ANYCONV_MAX_ISA", allowed[0])
    available = [gemm.name for gemm in native.int8_gemms()]
    assert choose_int8_gemm(None).name == next(f"{name}_int8" for name in allowed if f"{name}_int8" in available)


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
