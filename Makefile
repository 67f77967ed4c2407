# Each target sets up all that it needs. Only Rust and Python 3.11+ must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Without compiled bytecode, importing PyTorch takes twice as long.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find crates python -type f -not -name '*.pyc')
in_slurm = bed=$$(mktemp -d); trap 'tests/beds/slurm down $$bed' EXIT; tests/beds/slurm up $$bed && \
	tests/beds/slurm exec $$bed $(1)
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test test-rust test-s3 test-slurm quick-slurm quick lint format bench bench-slurm install

demo: $(VENV)/.demo install
	$(BIN)/python examples/survive.py

test: $(VENV)/.dev install $(VENV)/.horovod $(VENV)/.deepspeed test-rust
	$(BIN)/pytest -n 2 -m 'not s3 and not slurm' $(PYTEST_ARGS)

test-rust: $(VENV)/.tools
	cargo test --release --workspace --locked --quiet

# The tests of workflows again, on a real MinIO in a network of its own. Needs root, Debian and micromamba.
test-s3: $(VENV)/.dev install
	bed=$$(mktemp -d); trap 'tests/beds/s3 down $$bed' EXIT; tests/beds/s3 up $$bed && \
	tests/beds/s3 exec $$bed $(BIN)/pytest -n 2 --s3 -m 'stores or s3' $(PYTEST_ARGS)

# A test may take a whole cluster down, so each file has its own. Needs root and Debian.
test-slurm: $(VENV)/.horovod $(VENV)/.deepspeed
quick-slurm: PYTEST_ARGS += -m 'not frameworks'
test-slurm quick-slurm: $(VENV)/.dev install
	$(call in_slurm,true)
	$(MAKE) --jobs=2 --output-sync --keep-going $(patsubst tests/%.py,%.slurm,$(wildcard tests/test_slurm*.py)) \
		PYTEST_ARGS="$(PYTEST_ARGS)"

%.slurm:
	$(call in_slurm,$(BIN)/pytest --slurm --basetemp=$$bed/tmp tests/$*.py $(PYTEST_ARGS))

# The tests that import no large library.
quick: $(VENV)/.dev install
	$(BIN)/pytest -n 2 -m 'not frameworks and not s3 and not slurm' $(PYTEST_ARGS)

lint: $(VENV)/.dev
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/.dev
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(VENV)/.dev install $(VENV)/.horovod $(addprefix $(VENV)/peers/,flytekit flyte metaflow)
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

bench-slurm: $(VENV)/.dev install
	$(call in_slurm,$(BIN)/python benchmarks/run.py --only slurm $(BENCH_ARGS))

install: $(VENV)/.wheel

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv 'maturin>=1.9.4,<2'
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.tools pyproject.toml
	$(INSTALL) --group $*
	touch $@

# PyPI has only its source, which takes minutes to build.
$(VENV)/.horovod: python/oarlock/build_horovod.py | $(VENV)/.dev install
	$(BIN)/python -m oarlock.build_horovod
	touch $@

# It would compile this in each test that uses it.
$(VENV)/.deepspeed: $(VENV)/.dev
	PATH=$(BIN):$$PATH TORCH_EXTENSIONS_DIR=$(abspath $(VENV))/extensions python -c 'from deepspeed.comm.torch import build_shm_op; build_shm_op()'
	touch $@

# Each in an environment of its own, so that none is slowed by what the others install.
$(VENV)/peers/%: | $(VENV)/.tools
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@/bin/python $* || { rm -r $@; false; }

$(VENV)/.wheel: $(VENV)/.tools $(SOURCES)
	rm -rf dist
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out dist
	$(INSTALL) --reinstall-package oarlock dist/oarlock-*.whl
	touch $@
