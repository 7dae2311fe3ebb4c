name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      matrix:
        python: ["3.11", "3.13"]  # trace reuse reads bytecode, which differs between them
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for three CUDA builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: .ci/run --all
        env:
          UV_NO_CACHE: 1  # or every base's libraries would stay on the disk
