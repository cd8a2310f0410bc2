#!/bin/sh
# Builds and runs the kernel tests, which need no Python:
#   asan     under AddressSanitizer and UBSan, with AVX-512's tiling too
#   neon     for AArch64 (needs aarch64-linux-gnu-g++ and qemu-aarch64)
#   nehalem  on an x86 processor without AVX (needs qemu-x86_64); then a small model through the installed extension
# $PYTHON names the interpreter for that; the default is the one in .venv.
set -eu
cd "$(dirname "$0")/../.."
mode=${1:-}
tests=build/native-$mode/tests/native/kernel_tests

build() {
  cmake -S . -B "build/native-$mode" --log-level=WARNING -DANYCONV_PYTHON=OFF -DANYCONV_NATIVE_TESTS=ON \
    -DANYCONV_WERROR=ON "$@"
  cmake --build "build/native-$mode" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
}

case $mode in
  asan)
    build -DANYCONV_WIDE_GENERIC=ON -DCMAKE_BUILD_TYPE=None \
      -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    "$tests"
    ;;
  neon)
    build -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
      -DCMAKE_EXE_LINKER_FLAGS=-static
    qemu-aarch64 "$tests"
    ;;
  nehalem)
    build
    qemu-x86_64 -cpu Nehalem "$tests"
    qemu-x86_64 -cpu Nehalem "${PYTHON:-.venv/bin/python}" tests/native/old_cpu.py
    ;;
  *)
    echo "usage: $0 asan|neon|nehalem" >&2
    exit 2
    ;;
esac
