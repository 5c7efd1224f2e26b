#!/usr/bin/env bash
# Fuzzes one parser, with overflow checks on. The corpus and any failing input stay in target/fuzz.
# usage: tests/fuzz/run.sh (gguf | rows | table | request) SECONDS
set -euo pipefail
cd "$(dirname "$0")/../.."

parser=$1
seconds=$2

# libFuzzer is guided by LLVM's coverage instrumentation, which these flags turn on.
flags=-Cpasses=sancov-module
for option in level=4 inline-8bit-counters pc-table trace-compares; do
    flags+=" -Cllvm-args=-sanitizer-coverage-$option"
done
flags+=" -Coverflow-checks -Cdebug-assertions -Copt-level=1"

# Naming the target keeps the flags away from build scripts and procedural macros.
host=$(rustc --print host-tuple)
RUSTFLAGS=$flags cargo build --release --package fulmen-fuzz --target "$host"

# main.rs reads PARSER and INPUT. A dataset is parsed as a table if its name ends in .csv.
mkdir -p "target/fuzz/$parser"
export PARSER=$parser
export INPUT=target/fuzz/$parser.input
export RAYON_NUM_THREADS=1
if [ "$parser" = table ]; then
    INPUT=$INPUT.csv
fi
"target/$host/release/fuzz" -max_total_time="$seconds" -max_len=4096 -timeout=10 \
    -artifact_prefix="target/fuzz/$parser-" "target/fuzz/$parser" "tests/fuzz/seeds/$parser"
