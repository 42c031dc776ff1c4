name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The README's two commands, on a machine with nothing of ours: with a conda tool, and without.
  readme:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { toolchain: conda, container: "" }
          - { toolchain: system, container: "gcc:16" }
    container: ${{ matrix.container }}
    env:
      LEGERE_TOOLCHAIN: ${{ matrix.toolchain }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.toolchain == 'conda'
      - uses: lukka/get-cmake@latest
        if: matrix.toolchain == 'system'
      - run: ./run test
      - run: ./run demo

  everything:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
