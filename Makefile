# Each target sets up all that it needs. Only Rust and Python 3.11+ must be there.
PYTHON ?= python3
VENV ?= .venv
# Cargo's. `quick` builds sooner and runs slower. Rust's checks share the wheel's build of the libraries.
PROFILE ?= release
BIN := $(abspath $(VENV))/bin
# Without compiled bytecode, importing PyTorch takes twice as long.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find crates python -type f -not -name '*.pyc')
# The name of a test bed, and the command to run in a new one.
in_bed = bed=$$(mktemp -d); trap 'tests/beds/$(1) down $$bed' EXIT; tests/beds/$(1) up $$bed && \
	tests/beds/$(1) exec $$bed $(2)
ON_ONE_MACHINE := not s3 and not slurm and not kubernetes and not cuda and not newest and not chaos
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test test-all test-rust test-conda test-s3 test-slurm quick-slurm test-kubernetes test-cuda chaos beds quick lint format \
	bench bench-slurm bench-kubernetes install lock

demo: $(VENV)/.demo install
	$(BIN)/python examples/survive.py

# With every variant of the slow tests, of which `test` runs some.
test-all: PYTEST_ARGS += --all-variants
test test-all: $(VENV)/.dev install $(VENV)/.horovod $(VENV)/.deepspeed test-rust
	$(BIN)/pytest -n 3 -m '$(ON_ONE_MACHINE)' $(PYTEST_ARGS)

test-rust: $(VENV)/.tools
	cargo test --profile $(PROFILE) --workspace --tests --locked --quiet

# The wheel on the newest Python, as conda builds it: for an old C library, so parts of `os` are missing. Needs micromamba.
test-conda: $(VENV)/.dev install
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/conda --channel conda-forge 'python=3.15.*=*_cp315'
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV)/conda/bin/python --constraint dev.lock \
		--reinstall-package oarlock dist/oarlock-*.whl pytest pytest-xdist psutil pyyaml pydantic attrs numpy
	$(abspath $(VENV))/conda/bin/pytest -n 2 -m 'not frameworks and not s3' tests/test_newest_python.py tests/test_cache.py

# The tests of workflows again, on a real MinIO in a network of its own. Needs root, Debian and micromamba.
test-s3: $(VENV)/.dev install
	$(call in_bed,s3,$(BIN)/pytest -n 2 --s3 -m '(stores or s3) and not chaos' $(PYTEST_ARGS))

# A test may take a whole cluster down, so each file has its own. Needs root and Debian.
test-slurm: $(VENV)/.horovod $(VENV)/.deepspeed
quick-slurm: PYTEST_ARGS += -m 'not frameworks'
test-slurm quick-slurm: $(VENV)/.dev install
	$(call in_bed,slurm,true)
	$(MAKE) --jobs=2 --output-sync --keep-going $(patsubst tests/%.py,%.slurm,$(wildcard tests/test_slurm*.py)) \
		PYTEST_ARGS="$(PYTEST_ARGS)"

%.slurm:
	$(call in_bed,slurm,$(BIN)/pytest --slurm --basetemp=$$bed/tmp tests/$*.py $(PYTEST_ARGS))

# Needs root, Debian, micromamba and cgroup v1.
test-kubernetes: $(VENV)/.dev install $(VENV)/.models $(VENV)/peers/kfp
	$(call in_bed,cloud,$(BIN)/pytest -n 3 --kubernetes --basetemp=$$bed/tmp -m 'kubernetes and not chaos' $(PYTEST_ARGS))

# Each seed is a round of so many faults in each of four settings. It needs what the tests on clusters need.
SEEDS ?= 1 2 3 4 5
FAULTS ?= 25
CHAOS = $(BIN)/pytest --basetemp=$$bed/tmp --faults $(FAULTS) $(PYTEST_ARGS) --seeds $(SEEDS) -- tests/test_chaos.py::test_on_$*
chaos: $(VENV)/.dev install
	$(call in_bed,s3,true)
	$(MAKE) --jobs=2 --output-sync --keep-going one_machine.chaos one_machine_with_s3.chaos slurm.chaos
	$(MAKE) kubernetes.chaos

one_machine.chaos: %.chaos:
	$(call in_bed,s3,$(CHAOS))
one_machine_with_s3.chaos: %.chaos:
	$(call in_bed,s3,env PYTEST_ADDOPTS=--s3 $(CHAOS))
slurm.chaos: %.chaos:
	$(call in_bed,slurm,env PYTEST_ADDOPTS=--slurm $(CHAOS))
kubernetes.chaos: %.chaos:
	$(call in_bed,cloud,env PYTEST_ADDOPTS=--kubernetes $(CHAOS))

# Needs an NVIDIA GPU, which CI lacks.
test-cuda: $(VENV)/.dev install
	$(BIN)/pytest -n 3 -m cuda $(PYTEST_ARGS)

# Installs their servers, which two that start at once cannot both do.
beds:
	$(call in_bed,slurm,true)
	$(call in_bed,cloud,true)

# The tests that import no large library.
quick: $(VENV)/.dev install
	$(BIN)/pytest -n 2 -m 'not frameworks and $(ON_ONE_MACHINE)' $(PYTEST_ARGS)

lint: $(VENV)/.dev
	cargo fmt --all --check
	cargo clippy --profile $(PROFILE) --workspace --all-targets --locked -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/.dev
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Takes the newest libraries for the tests. Between such updates, no release of theirs can break a test.
lock: $(VENV)/.tools
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --group dev --upgrade --no-header --no-annotate -o dev.lock

bench: $(VENV)/.dev install $(VENV)/.horovod $(addprefix $(VENV)/peers/,flytekit flyte metaflow ray)
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

bench-slurm: $(VENV)/.dev install
	$(call in_bed,slurm,$(BIN)/python benchmarks/run.py --only slurm $(BENCH_ARGS))

bench-kubernetes: $(VENV)/.dev install
	$(BIN)/python -m pip download --quiet --dest $(VENV)/wheels cloudpickle
	$(call in_bed,cloud,$(BIN)/python benchmarks/run.py --only kubernetes $(BENCH_ARGS))

install: $(VENV)/.wheel-$(PROFILE)

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv 'maturin>=1.9.4,<2'
	touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.tools pyproject.toml dev.lock
	$(INSTALL) --group $* --constraint dev.lock
	touch $@

# PyPI has only its source, which takes minutes to build.
$(VENV)/.horovod: python/oarlock/build_horovod.py | $(VENV)/.dev install
	$(BIN)/python -m oarlock.build_horovod
	touch $@

# It would compile this in each test that uses it.
$(VENV)/.deepspeed: $(VENV)/.dev
	PATH=$(BIN):$$PATH TORCH_EXTENSIONS_DIR=$(abspath $(VENV))/extensions python -c 'from deepspeed.comm.torch import build_shm_op; build_shm_op()'
	touch $@

# A test bed has no way to Hugging Face.
$(VENV)/.models: $(VENV)/.dev
	HF_HOME=$(abspath $(VENV))/models $(BIN)/hf download --quiet timm/resnet18.a1_in1k model.safetensors
	touch $@

# Each in an environment of its own, so that none is slowed or held back by what the others install.
$(VENV)/peers/ray: ALSO = 'ray[train]' torchvision --group demo
$(VENV)/peers/%: | $(VENV)/.tools
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --compile-bytecode --python $@/bin/python $* $(ALSO) || { rm -r $@; false; }

$(VENV)/.wheel-$(PROFILE): $(VENV)/.tools $(SOURCES)
	rm -rf dist $(VENV)/.wheel-*
	$(BIN)/maturin build --profile $(PROFILE) --locked --interpreter $(BIN)/python --out dist
	$(INSTALL) --reinstall-package oarlock dist/oarlock-*.whl
	touch $@
