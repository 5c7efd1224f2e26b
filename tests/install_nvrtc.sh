#!/usr/bin/env bash
# Installs NVIDIA's wheels for the tests. NVRTC and the CUDA headers go into FOLDER/12 and
# FOLDER/13, one for each version of CUDA. ptxas and nvdisasm go into FOLDER/tools/bin.
# usage: install_nvrtc.sh FOLDER
set -euo pipefail

install_into() {
    python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$@"
}

for version in 12.8.1 13.0.2; do
    install_into "$1/${version%%.*}" "cuda-toolkit[cudart,nvrtc]==$version"
done

# ptxas has the version of the older NVRTC, whose PTX it assembles.
install_into "$1/tools" nvidia-cuda-nvcc-cu12==12.8.93 nvidia-cuda-nvdisasm==13.2.51
mkdir -p "$1/tools/bin"
ln -sf ../nvidia/cuda_nvcc/bin/ptxas ../nvidia/cu13/bin/nvdisasm "$1/tools/bin"
