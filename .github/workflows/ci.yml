name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Tests and lint, newest dependencies
            command: .ci/run
          - name: Tests, oldest dependencies
            command: make test-oldest
          - name: Tests, Python 3.15 without h5py
            python: "3.15"
            command: make test PYTHON=python3.15
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }} # if empty, the file's
          python-version-file: .python-version
          cache: pip
      - name: Install GDAL's commands, which write some of the test files
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends gdal-bin
      - run: ${{ matrix.command }}
