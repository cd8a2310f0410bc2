#!/usr/bin/env bash
# run.sh DRIVER ARGUMENTS...: runs `python ARGUMENTS...` with one OpenCL driver or compiler, on Debian 12 for x86-64.
#
#   rusticl    Debian 12's Mesa, on the processor
#   mesa       a current Mesa, from Debian 13's backports
#   intel      Intel's CPU runtime, from PyPI
#   compilers  the device libraries of AMD's GPUs, for clang-15, which PoCL brings; and ocloc, for Intel's
#
# Each is unpacked in build/drivers, so no other program sees it. Mesa needs libclc-15, which it looks for in /usr.
set -euo pipefail
driver=$1
shift
root=$(cd "$(dirname "$0")/../.." && pwd)/build/drivers/$driver
libraries=$root/usr/lib/x86_64-linux-gnu
python=python

# The packages, and whatever they need that is not installed.
unpack() {
  mkdir -p "$root/archives/partial"
  apt-get install -qq --download-only --reinstall --no-install-recommends -o Debug::NoLocking=true \
    -o Dir::Cache::archives="$root/archives" -o APT::Sandbox::User="$(id -un)" "$@"
  for package in "$root"/archives/*.deb; do dpkg -x "$package" "$root"; done
  rm -r "$root/archives"
}

fetch_rusticl() { unpack mesa-opencl-icd; }

fetch_compilers() { unpack rocm-device-libs intel-opencl-icd; }

fetch_intel() { python -m pip install --quiet --ignore-installed --prefix "$root" intel-opencl-rt intel-cmplr-lib-rt; }

# It needs Debian 13's C library, so it gets a copy of Python that starts with that one's loader.
fetch_mesa() {
  mkdir -p "$root/lists/partial" && touch "$root/status"
  printf 'deb http://deb.debian.org/debian %s main\n' trixie trixie-backports >"$root/sources.list"
  local apart=(-o Dir::Etc::sourcelist="$root/sources.list" -o Dir::Etc::sourceparts=- -o Dir::Cache="$root"
    -o Dir::State::lists="$root/lists" -o Dir::State::status="$root/status" -o APT::Sandbox::User="$(id -un)")
  apt-get update -qq "${apart[@]}"
  unpack "${apart[@]}" --target-release trixie-backports mesa-opencl-icd
  ln -sfn "$root"/usr/lib/llvm-*/lib "$root/usr/lib/lib" # where it then looks for the headers of Clang

  python -m venv --copies --without-pip "$root/python"
  python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
    >"$(echo "$root"/python/lib/python*/site-packages)/outer.pth"
  python -m pip install --quiet --prefix "$root/patchelf" --ignore-installed patchelf
  local patchelf=$root/patchelf/bin/patchelf copy=$root/python/bin/python
  "$patchelf" --set-interpreter "$libraries/ld-linux-x86-64.so.2" "$copy"
  "$patchelf" --add-needed libm.so.6 --add-needed libstdc++.so.6 "$copy" # or a library with a RUNPATH loads the old ones
  "$patchelf" --force-rpath --set-rpath "$libraries:$("$patchelf" --print-rpath "$copy")" "$copy"
}

if [ ! -f "$root/.ready" ]; then
  "fetch_$driver"
  touch "$root/.ready"
fi

export RUSTICL_ENABLE=llvmpipe
case $driver in
  rusticl) export OCL_ICD_VENDORS=$libraries/libRusticlOpenCL.so.1 LD_LIBRARY_PATH=$libraries ;;
  mesa)
    export OCL_ICD_VENDORS=$libraries/libRusticlOpenCL.so.1
    LD_LIBRARY_PATH=$(python -c "import sys; print(sys.prefix)")/lib && export LD_LIBRARY_PATH # for the outer one's MPI
    python=$root/python/bin/python
    ;;
  intel) export OCL_ICD_VENDORS=$root/lib/libintelocl.so LD_LIBRARY_PATH=$root/lib ;;
  compilers) export ANYCONV_TEST_COMPILERS=$root LD_LIBRARY_PATH=$libraries ;;
esac
# Or the tests would all be skipped, and pass.
"$python" -c "import anyconv; print(anyconv.OpenCLDevice())"
exec "$python" "$@"
