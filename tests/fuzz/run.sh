#!/usr/bin/env bash
# Fuzzes one parser, with overflow checks on. The corpus and any failing input stay in target/fuzz.
# usage: tests/fuzz/run.sh (gguf | rows | table | request) SECONDS
set -euo pipefail
cd "$(dirname "$0")/../.."

host=$(rustc --print host-tuple)
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="-Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-} -Coverflow-checks -Cdebug-assertions -Copt-level=1" \
    cargo build --release --package fulmen-fuzz --target "$host"

mkdir -p "target/fuzz/$1"
export PARSER=$1 INPUT=target/fuzz/$1.input RAYON_NUM_THREADS=1
[ "$1" = table ] && INPUT=$INPUT.csv
"target/$host/release/fuzz" -max_total_time="$2" -max_len=4096 -timeout=10 -artifact_prefix="target/fuzz/$1-" \
    "target/fuzz/$1" "tests/fuzz/seeds/$1"
