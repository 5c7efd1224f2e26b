#!/usr/bin/env bash
# Installs NVIDIA's wheels of NVRTC and the CUDA headers for the tests: CUDA 12 in FOLDER/12, and CUDA 13 in FOLDER/13.
# usage: install_nvrtc.sh FOLDER
set -euo pipefail

for version in 12.8.1 13.0.2; do
    python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$1/${version%%.*}" \
        "cuda-toolkit[cudart,nvrtc]==$version"
done
