#!/usr/bin/env bash
# Builds a release archive for this machine in target/package. The archive holds the binary, shell
# completions, the manual and the recipes.
# usage: scripts/package.sh [FEATURES]
# example: scripts/package.sh cuda
set -euo pipefail
cd "$(dirname "$0")/.."

features=${1:-}
target=${CARGO_TARGET_DIR:-target}
cargo build --release --locked --package fulmen --features "$features"

version=$("$target/release/fulmen" --version | cut -d' ' -f2)
name=fulmen-$version-$(rustc --print host-tuple)
if [ -n "$features" ]; then
    name=$name-${features//,/-}
fi
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT

mkdir -p "$staging/$name"/{bin,completions} "$target/package"
strip -o "$staging/$name/bin/fulmen" "$target/release/fulmen"
"$staging/$name/bin/fulmen" completions bash >"$staging/$name/completions/fulmen.bash"
"$staging/$name/bin/fulmen" completions zsh >"$staging/$name/completions/_fulmen"
"$staging/$name/bin/fulmen" completions fish >"$staging/$name/completions/fulmen.fish"
cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE NOTICE docs configs calibration export "$staging/$name"

# The archive gets its final name only when it is complete.
tar -czf "$target/package/$name.partial" -C "$staging" "$name"
cd "$target/package"
mv "$name.partial" "$name.tar.gz"

# macOS has shasum in place of sha256sum.
if command -v sha256sum >/dev/null; then
    sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
else
    shasum -a 256 "$name.tar.gz" >"$name.tar.gz.sha256"
fi
echo "$PWD/$name.tar.gz"
