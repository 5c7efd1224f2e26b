#!/usr/bin/env bash
# Builds a release archive for this machine in target/package: the binary, shell completions, the manual and the recipes.
# usage: scripts/package.sh [FEATURES]     such as: scripts/package.sh cuda
set -euo pipefail
cd "$(dirname "$0")/.."

features=${1:-}
target=${CARGO_TARGET_DIR:-target}
cargo build --release --locked --package fulmen --features "$features"

version=$("$target/release/fulmen" --version | cut -d' ' -f2)
name=fulmen-$version-$(rustc --print host-tuple)${features:+-${features//,/-}}
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT

mkdir -p "$staging/$name"/{bin,completions} "$target/package"
strip -o "$staging/$name/bin/fulmen" "$target/release/fulmen"
for pair in bash:fulmen.bash zsh:_fulmen fish:fulmen.fish; do
    "$staging/$name/bin/fulmen" completions "${pair%:*}" >"$staging/$name/completions/${pair#*:}"
done
cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE NOTICE docs configs calibration export "$staging/$name"

tar -czf "$target/package/$name.partial" -C "$staging" "$name"
cd "$target/package"
mv "$name.partial" "$name.tar.gz"
if command -v sha256sum >/dev/null; then sha256sum "$name.tar.gz"; else shasum -a 256 "$name.tar.gz"; fi >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
