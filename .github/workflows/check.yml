name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The tests on Slurm, Kubernetes and S3 need a Debian machine as root, and `.ci/run` has those.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch and TensorFlow
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make lint test

  wheel:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          args: --release --locked --out dist
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - name: Run a job on the newest Python
        run: |
          pip install dist/*.whl
          cd "$RUNNER_TEMP"
          python -c 'import oarlock as ol; assert ol.task(lambda x: x + 1)(1) == 2'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist
