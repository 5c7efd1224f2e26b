#!/usr/bin/env bash
# Makes FOLDER a CUDA_PATH with just NVRTC and the headers, from NVIDIA's own packages on PyPI.
# usage: install_nvrtc.sh FOLDER
set -euo pipefail

mkdir -p "$1/include" "$1/lib"
python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$1/packages" \
    nvidia-cuda-{nvrtc,runtime,cccl,nvcc}-cu12==12.8.\*
for part in cccl nvcc runtime; do
    cp -R "$1/packages/nvidia/cuda_$part/include/." "$1/include"
done
mv "$1"/packages/nvidia/cuda_nvrtc/lib/libnvrtc* "$1/lib"
rm -r "$1/packages"
