# Builds and smoke-tests the wheel, the sdist, the archives and the images. A tag such as v0.1.0 also publishes them.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency: release-${{ github.ref }}

defaults:
  run:
    shell: bash

env:
  RUST_VERSION: "1.95"

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag names the workspace's version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  wheel:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # pyproject.toml turns on abi3 and CUDA, so one wheel serves every Python and machine.
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST_VERSION }}
          manylinux: 2_28
          args: --release --locked --out dist
      - name: Install the wheel with NVIDIA's, and use it
        run: |
          wheels=(dist/*-abi3-manylinux*.whl)
          venv=$RUNNER_TEMP/venv
          python3 -m venv "$venv"
          "$venv/bin/pip" install "${wheels[0]}[cuda]"
          scripts/smoke_test.sh cuda "$venv/bin/fulmen"
          "$venv/bin/python" -I -c 'import fulmen; fulmen.Model("tests/fixtures/llama")'
          "$venv/bin/fulmen" doctor --device cpu --json |
            jq --exit-status '[.machine[] | select(.found) | .name] | contains(["NVRTC", "headers", "cuBLASLt"])'
      - uses: actions/upload-artifact@v5
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install "$RUST_VERSION" --profile minimal && rustup default "$RUST_VERSION"
      - run: pipx run maturin sdist --out dist
      # Only a build from the sdist shows that it holds every file that the binary embeds.
      - name: Build from the sdist, and use the result
        run: |
          venv=$RUNNER_TEMP/venv
          python3 -m venv "$venv"
          "$venv/bin/pip" install dist/*.tar.gz
          scripts/smoke_test.sh cuda "$venv/bin/fulmen"
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  archive:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # The wheel's C library, so that the binary runs on the same machines.
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        build: [cpu, cuda]
    env:
      BUILD: ${{ matrix.build }}
      FEATURES: ${{ matrix.build == 'cuda' && 'cuda' || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
            sh -s -- -y --profile minimal --default-toolchain "$RUST_VERSION"
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"
      - run: scripts/package.sh "$FEATURES"
      - name: Unpack the archive, and use it
        run: |
          tar -xzf target/package/*.tar.gz -C "$RUNNER_TEMP"
          scripts/smoke_test.sh "$BUILD" "$RUNNER_TEMP"/fulmen-*/bin/fulmen
      - uses: actions/upload-artifact@v5
        with:
          name: archive-${{ matrix.build }}
          path: target/package/*.tar.gz
          if-no-files-found: error

  # A release's file may have at most 2 GiB, which is too little for the CUDA image. So the images go to the
  # repository's registry once everything else has passed, and the release gets their digests.
  image:
    needs: [wheel, sdist, archive]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        build: [cpu, cuda]
    env:
      BUILD: ${{ matrix.build }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the CUDA toolkit and the build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --target "$BUILD" --tag fulmen .
      - run: scripts/smoke_test.sh "$BUILD" docker run --rm --volume "$PWD":/data:ro fulmen
      - name: Push the image
        if: github.ref_type == 'tag'
        env:
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$BUILD
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag fulmen "$image"
          docker push "$image"
          docker inspect --format '{{index .RepoDigests 0}}' "$image" >"image-$BUILD.txt"
      - uses: actions/upload-artifact@v5
        if: github.ref_type == 'tag'
        with:
          name: image-${{ matrix.build }}
          path: image-${{ matrix.build }}.txt
          if-no-files-found: error

  # The only job that may write to the repository runs none of its code.
  release:
    if: github.ref_type == 'tag'
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Publish the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          files=(*)
          sha256sum -- "${files[@]}" >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "${files[@]}" SHA256SUMS
