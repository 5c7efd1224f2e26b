#!/usr/bin/env bash
# Packs the GPU check for a machine without a checkout, Rust or a network, into target/package/fulmen-gpu-check.tar.xz.
# That machine needs NVIDIA's driver, compute-sanitizer, and PyTorch for CUDA, whose wheels bring NVRTC and cuBLASLt.
#
# usage: scripts/pack_gpu_check.sh [PYTHON_VERSION]     the version on that machine; 3.12 by default
# there: tar -xf fulmen-gpu-check.tar.xz && fulmen-gpu-check/check --report gpu-report.md
set -euo pipefail
cd "$(dirname "$0")/.."

python_version=${1:-3.12}
most_bytes=$((60 << 20))
target=${CARGO_TARGET_DIR:-target}
archive=$target/package/fulmen-gpu-check.tar.xz
cargo build --release --locked --package fulmen --features cuda

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
pack=$staging/fulmen-gpu-check
mkdir -p "$pack/target/release" "$target/package"

# The files keep their places, as the scripts find each other by those.
strip -o "$pack/target/release/fulmen" "$target/release/fulmen"
cp --parents -R LICENSE NOTICE configs/contracts tests/cuda_emulator \
    tests/oracles/{check_gpu,gpu_steps,make_tiny,peers,prompts,whole_models}.py "$pack"
find tests/fixtures/{qwen3_5,gemma4} -maxdepth 1 -type f -exec cp --parents {} "$pack" \;

# The oracle goes along in the version that the tests use. PyTorch and its NumPy are the machine's own.
install() {
    python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --root-user-action ignore \
        --no-compile --only-binary :all: \
        --python-version "$python_version" --target "$pack/python" "$@"
}
install "$(grep '^transformers==' tests/oracles/requirements.txt)" psutil
rm -r "$pack/python/bin"
install --no-deps accelerate peft
rm -rf "$pack"/python/{bin,numpy*}

cat >"$pack/check" <<'END'
#!/bin/sh
here=$(dirname "$(realpath "$0")")
PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} exec python3 "$here/tests/oracles/check_gpu.py" "$@"
END
chmod +x "$pack/check"

XZ_OPT='-T0 -6' tar -cJf "$staging/archive" -C "$staging" fulmen-gpu-check
bytes=$(stat -c %s "$staging/archive")
if [ "$bytes" -gt "$most_bytes" ]; then
    echo "error: the archive has $bytes bytes, which is over 60 MiB" >&2
    exit 1
fi
mv "$staging/archive" "$archive"
echo "$archive: $((bytes >> 20)) MiB"
