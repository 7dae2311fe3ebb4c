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
    timeout-minutes: 90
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
      - run: .ci/run
        env:
          PYTHON: python${{ matrix.python }}
          UV_NO_CACHE: 1  # or every base's libraries would stay on the disk

  vllm:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: pip install --no-cache-dir "vllm==0.33.*" expecttest hypothesis pytest -e .
      - run: python -c "import vllm"  # without it the tests would be skipped
      - run: torch-tiller run -m pytest test/examples/test_vllm.py

  export:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: pip install --no-cache-dir "torch==$(tail -n 1 patches/releases)" -e '.[test]'
      - run: python .ci/check_export.py --tests
