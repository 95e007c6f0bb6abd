# Each target installs what it needs into .venv. pybullet has wheels only up to Python 3.11.
PYTHON ?= $(shell for p in python3.11 python3.10 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# `make test-torch26` has an environment of its own, at the HumanCLAW release's versions. To use one that you have,
# with clawfleet's dependencies and TEST_TOOLS in it: make test-torch26 TORCH26_PYTHON=/path/to/python
RELEASE_PINS := torch==2.6.0 numpy==1.26.4 scipy==1.15.3 pillow==10.4.0
TEST_TOOLS := hypothesis pytest pytest-asyncio pytest-timeout
TORCH26_PYTHON ?= .venv-torch26/bin/python

# One more than the cores, since many tests wait for other processes.
TEST_WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

unexport PYTHONDONTWRITEBYTECODE  # or each process that a test starts would compile PyTorch and Ray again

.PHONY: run test test-wheel test-torch26 lint bench

run: .venv/installed
	$(BIN)/clawfleet demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --maxprocesses 4 --dist worksteal

test-wheel: .venv/installed
	tools/test_wheel.sh $(BIN)/python

test-torch26: $(if $(filter .venv-torch26/%,$(TORCH26_PYTHON)),.venv-torch26/installed)
	@$(TORCH26_PYTHON) -c 'import sys, torch; sys.exit(not torch.__version__.startswith("2.6."))' \
		|| { echo "TORCH26_PYTHON: $(TORCH26_PYTHON) does not have PyTorch 2.6"; exit 2; }
	$(TORCH26_PYTHON) -m pytest tests/engine/motion tests/bench/test_motion.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/clawfleet bench motion --batch 16 --repeats 1
	$(BIN)/clawfleet bench skills
	$(BIN)/clawfleet bench world
	$(BIN)/clawfleet bench engine --concurrency 1,32
	$(BIN)/clawfleet bench endpoint --max-concurrency 8

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' \
		|| { echo "clawfleet needs Python 3.10 or later, best 3.11: make PYTHON=/path/to/python3.11"; exit 2; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 12))' \
		|| echo "Python 3.11 is preferred: on later ones pip compiles pybullet, which needs a C++ compiler and minutes."
	$(PYTHON) -m venv .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/installed-dev: .venv/pyvenv.cfg pyproject.toml constraints.txt
	@echo "Installing into .venv, with the development tools; the first time takes a few minutes."
	$(INSTALL) '.[dev]' --no-compile
	@touch .venv/installed $@

.venv-torch26/installed: pyproject.toml
	@echo "Installing PyTorch 2.6 into .venv-torch26; the first time takes a few minutes."
	$(PYTHON) -m venv .venv-torch26
	.venv-torch26/bin/python -m pip install --quiet $(RELEASE_PINS) $(TEST_TOOLS) --editable .
	@touch $@
