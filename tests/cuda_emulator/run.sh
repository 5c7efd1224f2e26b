#!/usr/bin/env bash
# Runs a command against stand-ins for NVIDIA's driver, NVRTC, cuBLASLt and NCCL, which it builds on first use.
# It needs x86-64 Linux, g++ and make. docs/cuda-emulator.md describes the settings.
#
# usage: tests/cuda_emulator/run.sh COMMAND...
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: $0 COMMAND..." >&2
    exit 2
fi

sources=$(dirname "$(realpath "$0")")
# Each version of the emulator has a folder of its own, so that no compiled kernel outlives the headers that it used.
version=$(cd "$sources" && find Makefile ./*.cpp ./*.h include -type f | sort | xargs cat | sha256sum | cut -c1-12)
build=$(realpath -m "$sources/../../target/cuda-emulator/$version")

if [ ! -e "$build/built" ]; then
    mkdir -p "$build"
    # Tests start several of these at once.
    flock "$build/lock" make --silent --jobs=2 --directory="$sources" BUILD="$build" >&2
fi

mode=${CUDA_EMULATOR_MODE:-execute}
case $mode in
execute | count)
    export CUDA_PATH=$build/toolkit
    libraries=$build/toolkit/lib:$build/lib
    ;;
compile)
    libraries=$build/lib
    ;;
*)
    echo "CUDA_EMULATOR_MODE is $mode; use execute, count or compile" >&2
    exit 2
    ;;
esac

export CUDA_EMULATOR_BUILD=$build
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# A real GPU could not load what the stand-in NVRTC compiles, so that must stay out of the user's cache of kernels.
export FULMEN_KERNEL_CACHE=${CUDA_EMULATOR_KERNEL_CACHE:-$build/cubecl-$mode}
exec "$@"
