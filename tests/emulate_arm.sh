#!/usr/bin/env bash
# Runs the tests of fulmen-simd for 64-bit Arm under qemu-user.
# The script needs Debian's packages qemu-user and gcc-aarch64-linux-gnu, and a rustc (or $RUSTC)
# with the target aarch64-unknown-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p target
"${RUSTC:-rustc}" --edition 2024 -O --test --target aarch64-unknown-linux-gnu -C linker=aarch64-linux-gnu-gcc \
    crates/fulmen-simd/src/lib.rs -o target/simd-tests-arm
qemu-aarch64 -L /usr/aarch64-linux-gnu target/simd-tests-arm --nocapture
