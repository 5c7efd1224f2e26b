#!/usr/bin/env bash
# Checks that a packaged `fulmen` has the workspace's version, passes `doctor` on the CPU, answers a
# request, and has CUDA built in exactly if it should. COMMAND runs in the repository's root.
# usage: scripts/smoke_test.sh cpu|cuda COMMAND...
# example: scripts/smoke_test.sh cuda docker run --rm -v "$PWD":/data fulmen
set -euo pipefail
cd "$(dirname "$0")/.."

expected_build=$1
shift

fail() {
    echo "error: $1" >&2
    exit 1
}

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
[ "$("$@" --version)" = "fulmen $version" ] || fail "the version is not $version"

# Only a build with CUDA looks for NVRTC.
report=$("$@" doctor --device cpu --json) || fail "doctor failed: $report"
build=cpu
if [[ $report == *'"NVRTC"'* ]]; then
    build=cuda
fi
[ "$build" = "$expected_build" ] || fail "this is a build for $build, and not for $expected_build"

answer=$("$@" decide tests/fixtures/request.json --model tests/fixtures/llama --device cpu --json)
[[ $answer == *'"probabilities"'* ]] || fail "the response has no probabilities: $answer"
