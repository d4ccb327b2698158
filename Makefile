# Every target does its own set-up, given Rust, a C++ compiler and Python 3.10 or later.
#
#   make setup          build ferl, as .venv/bin/ferl
#   make wheel          build a wheel in dist/
#   make test           run the linters and the quick tests; ARGS go to pytest
#   make test-rust, make test-python  run one language's quick tests
#   make test-slow      run the long checks that need no cluster
#   make test-ray       run the tests that need one, on Ray; those of two hosts need root and iproute2
#   make test-ray-oldest  run the core of them on the oldest Ray that ferl allows, or all with ARGS="-m ray"
#   make demo           train a small model on word problems; METHOD=ppo, dapo, spin or lora, and
#                       ARGS for ferl train, are optional
#   make bench          time ferl and TRL side by side; see ARGS=--help
#   make compare REF=COMMIT  compare this build with that commit's, or with WHEEL=FILE, bit for bit
#                       and in speed; see ARGS=--help
#   make sweep          try every causal language model of transformers, and write docs/families.md;
#                       see ARGS=--help
#   make gpu-check      try ferl on this machine's GPU, and write gpu-check.txt and gpu-check.json
#   make rehearse-gpu-check PYTHON=python3.12  run that check from the wheel on the emulator, offline
#                       and with only our GPU machine's packages; WHEEL=FILE saves building one
#   make test-install   install the wheel and the last commit in new environments (slow)
#   make pins           resolve requirements/*.in again (needs uv)

PYTHON ?= python3
REHEARSAL ?= .venv-gpu-machine

BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
WITH_LIBTORCH := $(BIN)/python build_backend/ferl_build.py
CARGO := $(WITH_LIBTORCH) cargo
CARGO_FLAGS := --release --workspace --locked
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find .cargo crates -type f) $(wildcard build_backend/*.py)
# Two tests at a time. Each run has a thread for every core, and idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal
# Each of the two processes has its own Ray head. A file's tests stay together and in order.
ON_RAY := -rs -n 2 --dist loadfile
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("platlib"))'

# $(call need,COMMAND,MESSAGE) stops with MESSAGE unless COMMAND succeeds.
need = @$(1) >/dev/null 2>&1 || { echo "error: $(2)" >&2; exit 1; }
python_from = $(1) -c 'import sys; sys.exit(sys.version_info < (3, $(2)))'

.PHONY: setup wheel test build-rust-tests test-rust test-python test-slow test-ray test-ray-oldest lint demo bench compare sweep gpu-check rehearse-gpu-check test-install pins tools
.NOTPARALLEL:

setup: $(BIN)/ferl

wheel: .venv/run.installed | tools
	rm -f dist/ferl-*.whl
	$(PIP) wheel --verbose --no-build-isolation --no-deps --wheel-dir dist .

test: lint test-rust test-python

build-rust-tests: setup .venv/test.installed
	$(CARGO) test $(CARGO_FLAGS) --no-run

test-rust: setup .venv/test.installed
	$(CARGO) test $(CARGO_FLAGS)

test-python: setup .venv/test.installed
	@# The tests start a thousand Python processes, which may be forbidden to write bytecode.
	$(BIN)/python -m compileall -q python
	$(PYTEST) $(ARGS)

test-slow: setup .venv/test.installed
	$(PYTEST) -m "slow and not ray" $(ARGS)

test-ray: setup .venv/test.installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest $(ON_RAY) -m ray $(ARGS)

test-ray-oldest: setup .venv-oldest-ray/installed
	OMP_WAIT_POLICY=passive .venv-oldest-ray/bin/python -m pytest $(ON_RAY) -m oldest_ray $(ARGS)

lint: .venv/run.installed .venv/test.installed | tools
	$(call need,cargo fmt --version,rustfmt is missing. Run: rustup component add rustfmt)
	$(call need,cargo clippy --version,clippy is missing. Run: rustup component add clippy)
	cargo fmt --all --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(CARGO) clippy $(CARGO_FLAGS) --all-targets -- -D warnings

demo: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo/run.sh $(ARGS)

bench: setup .venv-bench/installed
	.venv-bench/bin/python benchmarks/compare.py --ferl $(BIN)/ferl $(ARGS)

compare: setup .venv/test.installed
	$(call need,test -n "$(REF)$(WHEEL)$(filter --help,$(ARGS))",Name the other build: make compare REF=COMMIT or WHEEL=FILE)
	$(WITH_LIBTORCH) $(BIN)/python tests/compare_builds.py $(or $(WHEEL),$(REF)) $(ARGS)

sweep: setup .venv/test.installed
	$(BIN)/python tests/sweep.py $(ARGS)

gpu-check: setup .venv/test.installed
	$(BIN)/ferl gpu-check $(ARGS)

OFFLINE := unshare --map-root-user --net
rehearse-gpu-check: $(if $(WHEEL),,wheel) $(REHEARSAL)/installed
	$(call need,$(OFFLINE) true,It takes unshare and user namespaces to cut off the network.)
	rm -rf $(REHEARSAL)/ferl
	$(OFFLINE) $(REHEARSAL)/bin/python -m pip install --no-deps --no-index --target $(REHEARSAL)/ferl $(or $(WHEEL),dist/ferl-*.whl)
	PYTHONPATH=$(REHEARSAL)/ferl:tests $(OFFLINE) $(REHEARSAL)/bin/python -m support.rehearsal --report $(REHEARSAL)/gpu-check.txt $(ARGS)

test-install: wheel .venv/test.installed
	$(BIN)/pytest -m install tests/test_install.py

PIN := uv pip compile --quiet --universal --no-annotate --no-header
pins:
	$(PIN) --python-version 3.10 requirements/run.in -o requirements/run.txt
	$(PIN) --python-version 3.10 requirements/test.in -o requirements/test.txt
	$(PIN) --python-version 3.11 requirements/bench.in -o requirements/bench.txt
	grep -v '^ray==' requirements/test.txt | $(PIN) --python-version 3.10 --constraint /dev/stdin requirements/oldest-ray.in -o requirements/oldest-ray.txt

tools:
	$(call need,cargo --version,Rust is missing. Install it from https://rustup.rs and open a new shell.)
	$(call need,$(CXX) --version,A C++ compiler is missing. Install g++ or set CXX.)

$(BIN)/pip: | tools
	$(call need,$(call python_from,$(PYTHON),10),Python 3.10 or later is missing. Name one: make PYTHON=python3.12)
	$(PYTHON) -m venv .venv

.venv/run.installed .venv/test.installed: .venv/%.installed: requirements/%.txt | $(BIN)/pip
	$(PIP) install --requirement $<
	@touch $@

# Editable: a change to python/ needs no new build.
$(BIN)/ferl: $(SOURCES) .venv/run.installed | tools
	$(PIP) install --verbose --no-build-isolation --no-deps --editable .
	@touch $@

# TRL's environment falls back on .venv for pins that the two share, so both time the same torch.
.venv-bench/installed: $(wildcard requirements/*.txt) .venv/run.installed
	$(call need,$(call python_from,$(BIN)/python,11),TRL needs Python 3.11 or later. Delete .venv and name one: make bench PYTHON=python3.12)
	$(BIN)/python -m venv .venv-bench
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv-bench/bin/python $(SITE_PACKAGES))/shared.pth"
	.venv-bench/bin/python -m pip --disable-pip-version-check install --requirement requirements/bench.txt
	@touch $@

# It has only Ray. All else comes from .venv, whose own .pth files lead to ferl.
.venv-oldest-ray/installed: requirements/oldest-ray.txt .venv/test.installed
	$(call need,! $(call python_from,$(BIN)/python,13),The oldest Ray needs Python 3.12 or earlier. Delete .venv and name one: make test-ray-oldest PYTHON=python3.12)
	$(BIN)/python -m venv .venv-oldest-ray
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$(.venv-oldest-ray/bin/python $(SITE_PACKAGES))/shared.pth"
	.venv-oldest-ray/bin/python -m pip --disable-pip-version-check install --requirement $<
	@touch $@

# NVIDIA's gigabytes of libraries and headers suit any Python, so they are those of .venv.
$(REHEARSAL)/installed: requirements/gpu-machine.txt | .venv/run.installed
	$(call need,$(PYTHON) -c 'import sys; sys.exit(sys.version_info.minor != 12)',It needs Python 3.12. Name one: make rehearse-gpu-check PYTHON=python3.12)
	$(PYTHON) -m venv $(REHEARSAL)
	$(REHEARSAL)/bin/python -m pip --disable-pip-version-check install --no-deps --requirement $<
	ln -sfn "$$($(BIN)/python -c 'import nvidia; print(*nvidia.__path__)')" "$$($(REHEARSAL)/bin/python $(SITE_PACKAGES))/nvidia"
	@touch $@
