cmake_minimum_required(VERSION 3.18...3.31)
set(CMAKE_BUILD_TYPE Release CACHE STRING "How to optimise")
project(anyconv LANGUAGES CXX)

option(ANYCONV_WERROR "Treat warnings as errors" OFF)
option(ANYCONV_WIDE_GENERIC "Also build portable kernels with AVX-512's tiling, to test it on any machine" OFF)
set(ANYCONV_EMULATE_BF16_ON "" CACHE STRING "An instruction set to which emulated AVX-512 BF16 and AMX are added, to test them on any machine")
option(ANYCONV_ONLY_GENERIC "Leave out the kernels for particular processors" OFF)
option(ANYCONV_PYTHON "Build the extension anyconv._native" ON)
option(ANYCONV_NATIVE_TESTS "Add the target kernel_tests, which needs no Python" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "anyconv's kernels use GNU vector types, so they need GCC or Clang (clang-cl on Windows).")
endif()
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Each architecture has its own kernels, so there is no universal build. Name one in ARCHFLAGS.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move an AVX instruction into code that runs on any processor.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
# Not the shared one, since another module may have loaded an older version of it.
set(CMAKE_MSVC_RUNTIME_LIBRARY "MultiThreaded$<$<CONFIG:Debug>:Debug>")

# Sets `variable` to options that are spelled as for GCC. clang-cl wants a prefix, and reads some otherwise without it.
function(spell_options variable)
  if(CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  set(${variable} ${ARGN} PARENT_SCOPE)
endfunction()

include_directories(csrc)
# Kernels say where they fuse a multiplication and an addition; nothing else is fused behind their back.
spell_options(everywhere -Wall -Wextra -ffp-contract=off -fno-math-errno)
add_compile_options(${everywhere} $<$<BOOL:${ANYCONV_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
add_library(anyconv_core STATIC
  csrc/ops/epilogue.cpp
  csrc/ops/program.cpp
  csrc/runtime/cpu.cpp
  csrc/runtime/depth_first.cpp
  csrc/runtime/peak.cpp
  csrc/runtime/registry.cpp
  csrc/runtime/scratch.cpp
  csrc/runtime/segment.cpp
  csrc/runtime/step.cpp
  csrc/runtime/system.cpp
  csrc/runtime/team.cpp
  csrc/runtime/thread_pool.cpp
  csrc/runtime/worker.cpp
  csrc/tinycnn/conv.cpp
  csrc/tinycnn/detection.cpp
  csrc/tinycnn/indexing.cpp
  csrc/tinycnn/map.cpp
  csrc/tinycnn/matmul.cpp
  csrc/tinycnn/pool.cpp
  csrc/tinycnn/resample.cpp
  csrc/tinycnn/uniform.cpp
  csrc/avx/attention.cpp
  csrc/avx/blocked_gemm.cpp
  csrc/avx/copy.cpp
  csrc/avx/depthwise.cpp
  csrc/avx/direct.cpp
  csrc/avx/dot.cpp
  csrc/avx/epilogue.cpp
  csrc/avx/interpreter.cpp
  csrc/avx/map.cpp
  csrc/avx/matmul.cpp
  csrc/avx/normalization.cpp
  csrc/avx/operations.cpp
  csrc/avx/padded.cpp
  csrc/avx/pairing.cpp
  csrc/avx/phases.cpp
  csrc/avx/pool.cpp
  csrc/avx/resample.cpp
  csrc/avx/statistics.cpp
  csrc/avx/tile_gemm.cpp
  csrc/avx/weight_grad.cpp
  csrc/nnpack/fallback.cpp
  csrc/nnpack/forward.cpp
  csrc/nnpack/guard.cpp
  csrc/nnpack/weight_grad.cpp
  csrc/nnpack/weights.cpp
  csrc/amx/conv.cpp
  csrc/amx/split.cpp
  csrc/amx/staging.cpp
  csrc/amx/weight_grad.cpp
  csrc/amx/weights.cpp
  csrc/int8/blockwise.cpp
  csrc/int8/conv.cpp
  csrc/int8/depthwise.cpp
  csrc/int8/stages.cpp
  csrc/int8/weights.cpp
  csrc/int8/winograd.cpp
  csrc/images/jpeg_crop.cpp
  csrc/images/resize.cpp
)
target_link_libraries(anyconv_core PUBLIC Threads::Threads)
set_target_properties(anyconv_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
# The macros of <windows.h> must not reach other files.
set_source_files_properties(csrc/runtime/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Compiles SOURCES in the namespace `name`, with the compiler's OPTIONS and the VECTOR type of csrc/simd/vec.h. They run
# only on a processor that has all their FEATURES, which are flags of csrc/runtime/cpu_features.h.
function(compile_microkernels name)
  cmake_parse_arguments(arg "" "VECTOR" "FEATURES;OPTIONS;DEFINITIONS;SOURCES" ${ARGN})
  add_library(anyconv_${name} OBJECT ${arg_SOURCES})
  string(JOIN "|cpu::" features 0 ${arg_FEATURES})
  target_compile_definitions(anyconv_${name} PRIVATE
    ANYCONV_ISA=${name} ANYCONV_NAME="${name}" ANYCONV_FEATURES=${features} ANYCONV_VECTOR_${arg_VECTOR} ${arg_DEFINITIONS})
  spell_options(options ${arg_OPTIONS})
  target_compile_options(anyconv_${name} PRIVATE ${options})
  target_sources(anyconv_core PRIVATE $<TARGET_OBJECTS:anyconv_${name}>)
endfunction()

# Adds one GEMM micro-kernel, for a `type` of float32, bf16 or int8, to the instruction set `base`. Its SOURCES define the record `gemm`, and they alone are
# compiled with any further FEATURES and OPTIONS. This is all that an extension of an instruction set needs.
function(add_gemm_microkernel name base type)
  get_property(inherited GLOBAL PROPERTY anyconv_${base}_arguments)
  compile_microkernels(${name} ${inherited} ${ARGN})
  target_compile_definitions(anyconv_${name} PRIVATE ANYCONV_BASE=${base})
  set_property(GLOBAL APPEND_STRING PROPERTY anyconv_${type}_gemms "ENTRY(${name})")
endfunction()

set(image_kernels csrc/microkernels/compounds.cpp csrc/microkernels/depthwise.cpp csrc/microkernels/elementwise.cpp
  csrc/microkernels/normalization.cpp csrc/microkernels/pool.cpp csrc/microkernels/resample.cpp)

# Compiles all micro-kernels for a VECTOR type, with its FEATURES and OPTIONS.
function(add_instruction_set name)
  compile_microkernels(${name} ${ARGN} SOURCES
    ${image_kernels}
    csrc/microkernels/attention.cpp
    csrc/microkernels/fft.cpp
    csrc/microkernels/gemv.cpp
    csrc/microkernels/magnitudes.cpp
    csrc/microkernels/peak.cpp
    csrc/microkernels/softmax.cpp
    csrc/microkernels/table.cpp
    csrc/microkernels/winograd.cpp
  )
  set_property(GLOBAL PROPERTY anyconv_${name}_arguments ${ARGN})
  set_property(GLOBAL APPEND_STRING PROPERTY anyconv_instruction_sets "ENTRY(${name})")
  add_gemm_microkernel(${name}_f32 ${name} float32 SOURCES csrc/microkernels/gemm.cpp csrc/microkernels/paired_gemm.cpp)
endfunction()

# Adds bfloat16 to an instruction set, in two extensions. The first has the kernels on bf16 images, and a GEMM of dot
# products. The second has only a GEMM, of AMX's tiles.
function(add_bf16_extensions base first second)
  cmake_parse_arguments(arg "" "" "BOTH;SECOND" ${ARGN})
  set(both ${arg_BOTH} DEFINITIONS ANYCONV_BF16=${first})
  add_gemm_microkernel(${first} ${base} bf16 ${both}
    SOURCES ${image_kernels} csrc/microkernels/bf16_table.cpp csrc/microkernels/dot_gemm.cpp)
  add_gemm_microkernel(${second} ${base} bf16 ${both} ${arg_SECOND} SOURCES csrc/microkernels/amx_gemm.cpp)
endfunction()

# Adds the int8 GEMM micro-kernel `level`_int8. It borrows the BYTES and the DOTS of microkernels/int8.h from the levels
# that are named, and else compiles its own. Its GEMM is that of dot products, unless a source is given.
function(add_int8_extension level base)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "BYTES;DOTS;GEMM" "")
  if(NOT arg_GEMM)
    set(arg_GEMM int8_gemm.cpp)
  endif()
  set(sources csrc/microkernels/${arg_GEMM})
  foreach(part BYTES DOTS)
    if(NOT arg_${part})
      string(TOLOWER csrc/microkernels/int8_${part}.cpp source)
      list(APPEND sources ${source})
      set(arg_${part} ${level})
    endif()
  endforeach()
  add_gemm_microkernel(${level}_int8 ${base} int8 ${arg_UNPARSED_ARGUMENTS}
    DEFINITIONS ANYCONV_BYTES=${arg_BYTES}_int8 ANYCONV_DOTS=${arg_DOTS}_int8 SOURCES ${sources})
  set_target_properties(anyconv_${level}_int8 PROPERTIES UNITY_BUILD ON)
endfunction()

# On x86, GCC leaves independent dependency chains one after another unless it is asked to interleave them.
set_source_files_properties(csrc/microkernels/compounds.cpp csrc/microkernels/elementwise.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>;$<$<CXX_COMPILER_ID:GNU>:-fsched-pressure>")

# The compiler knows what it builds for. CMAKE_SYSTEM_PROCESSOR names the host's, when macOS or Windows cross-compiles.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ stddef.h ANYCONV_FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ stddef.h ANYCONV_FOR_AARCH64)

# The last instruction set that a processor supports is its default.
if(ANYCONV_WIDE_GENERIC)
  add_instruction_set(generic16 VECTOR WIDE OPTIONS -O1 -Wno-psabi)
endif()
add_instruction_set(generic VECTOR GENERIC)
add_int8_extension(generic generic)
if(ANYCONV_FOR_X86_64 AND NOT ANYCONV_ONLY_GENERIC)
  add_instruction_set(avx2 VECTOR AVX2 FEATURES avx avx2 fma OPTIONS -mavx2 -mfma -mtune=haswell)
  add_instruction_set(avx512 VECTOR AVX512 FEATURES avx avx2 fma avx512f
    OPTIONS -mavx512f -mfma -mprfchw -mtune=skylake-avx512)
  add_int8_extension(avx2 avx2)
  spell_options(vnni_option -mavxvnni)
  check_cxx_compiler_flag(${vnni_option} ANYCONV_COMPILES_AVX_VNNI) # GCC 11, Clang 12
  if(ANYCONV_COMPILES_AVX_VNNI)
    add_int8_extension(avx_vnni avx2 BYTES avx2 FEATURES avx_vnni OPTIONS -mavxvnni)
  endif()
  set(bytes FEATURES avx512bw avx512vl OPTIONS -mavx512bw -mavx512vl)
  add_int8_extension(avx512 avx512 ${bytes})
  add_int8_extension(avx512_vnni avx512 BYTES avx512 ${bytes} FEATURES avx512_vnni OPTIONS -mavx512vnni)
  spell_options(amx_option -mamx-bf16)
  check_cxx_compiler_flag(${amx_option} ANYCONV_COMPILES_AMX) # GCC 11, Clang 11
  if(ANYCONV_COMPILES_AMX)
    add_bf16_extensions(avx512 avx512_bf16 amx
      BOTH FEATURES avx512bw avx512vl avx512_bf16 OPTIONS -mavx512bw -mavx512vl -mavx512bf16
      SECOND FEATURES amx_bf16 OPTIONS -mamx-tile -mamx-bf16)
    add_int8_extension(amx avx512 BYTES avx512 DOTS avx512_vnni GEMM int8_amx_gemm.cpp ${bytes}
      FEATURES avx512_vnni amx_int8 OPTIONS -mamx-tile -mamx-int8)
  endif()
elseif(ANYCONV_FOR_AARCH64 AND NOT ANYCONV_ONLY_GENERIC)
  add_instruction_set(neon VECTOR NEON FEATURES neon)
  add_int8_extension(neon_dot neon FEATURES neon_dot OPTIONS -march=armv8.2-a+dotprod)
  spell_options(i8mm_option -march=armv8.2-a+dotprod+i8mm)
  check_cxx_compiler_flag(${i8mm_option} ANYCONV_COMPILES_I8MM) # GCC 10, Clang 11
  if(ANYCONV_COMPILES_I8MM)
    add_int8_extension(neon_i8mm neon BYTES neon_dot DOTS neon_dot GEMM int8_mmla_gemm.cpp
      FEATURES neon_dot neon_i8mm OPTIONS -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()
if(ANYCONV_EMULATE_BF16_ON)
  add_bf16_extensions(${ANYCONV_EMULATE_BF16_ON} emulated_bf16 emulated_amx BOTH DEFINITIONS ANYCONV_EMULATED)
  if(ANYCONV_EMULATE_BF16_ON MATCHES generic)
    add_int8_extension(emulated_amx ${ANYCONV_EMULATE_BF16_ON} BYTES generic GEMM int8_amx_gemm.cpp
      DEFINITIONS ANYCONV_EMULATED)
  endif()
endif()

get_property(instruction_sets GLOBAL PROPERTY anyconv_instruction_sets)
get_property(float32_gemms GLOBAL PROPERTY anyconv_float32_gemms)
get_property(bf16_gemms GLOBAL PROPERTY anyconv_bf16_gemms)
get_property(int8_gemms GLOBAL PROPERTY anyconv_int8_gemms)
set_property(SOURCE csrc/runtime/registry.cpp PROPERTY COMPILE_DEFINITIONS
  "ANYCONV_INSTRUCTION_SETS=${instruction_sets}" "ANYCONV_FLOAT32_GEMMS=${float32_gemms}"
  "ANYCONV_BF16_GEMMS=${bf16_gemms}" "ANYCONV_INT8_GEMMS=${int8_gemms}")

if(ANYCONV_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")
  pybind11_add_module(_native NO_EXTRAS
    csrc/bindings/detection.cpp csrc/bindings/images.cpp csrc/bindings/int8.cpp csrc/bindings/microkernels.cpp
    csrc/bindings/module.cpp csrc/bindings/opencl.cpp csrc/bindings/segment.cpp csrc/bindings/steps.cpp)
  # Parsing pybind11 once and optimising it lightly halves the time of a build.
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
  spell_options(lightly -O1)
  target_compile_options(_native PRIVATE ${lightly})
  target_link_libraries(_native PRIVATE anyconv_core)
  install(TARGETS _native LIBRARY DESTINATION anyconv)
  # Python finds the OpenCL sources beside the extension, however the package was installed.
  install(DIRECTORY cl_kernels DESTINATION anyconv)
endif()

if(ANYCONV_NATIVE_TESTS)
  add_subdirectory(tests/native EXCLUDE_FROM_ALL)
endif()
