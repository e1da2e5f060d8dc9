# THIS WORKFLOW HAS NEVER RUN. docs/systems.md says what has been tested, and how.
name: systems

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest runners, since a program needs a C library as new as the one that it was built with.
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-22.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-22.04-arm }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.symlinks true
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked --no-fail-fast
      - run: cargo xtask dist --host-only
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: target/dist/

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
