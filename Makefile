# Each target installs what it needs into .venv. docs/install.md describes PYTHON, CONDA, INSTALLER and TORCH.
first_working = $(shell for each in $(1); do "$$each" --version >/dev/null 2>&1 && echo "$$each" && break; done)
PYTHON ?= $(call first_working,python3.11 python3.10 python3)
# Only the command line overrides this. Some machines, such as GitHub's runners, set $CONDA to conda's folder.
CONDA = $(call first_working,micromamba mamba conda "$$MAMBA_EXE" "$$CONDA_EXE")
unexport CONDA
TORCH ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda || echo cpu)

# pybullet has wheels only up to Python 3.11. Without such a Python, conda-forge supplies one. Its own pybullet is not
# used, since that is an older Bullet than the one that the tests and the stored runs were made with.
HAS_WHEELS = $(filter 3.10.% 3.11.%,$(shell "$(PYTHON)" --version 2>/dev/null))
INSTALLER ?= $(if $(HAS_WHEELS),pip,$(if $(CONDA),conda,pip))
CPU_TORCH = $(if $(filter cpu,$(TORCH)),pytorch-cpu=$(shell sed -n 's/^torch==//p' constraints.txt))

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
.DELETE_ON_ERROR:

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
	$(if $(filter pip conda,$(INSTALLER)),,$(error INSTALLER: expected pip or conda, found "$(INSTALLER)"))
	$(if $(filter cpu cuda,$(TORCH)),,$(error TORCH: expected cpu or cuda, found "$(TORCH)"))
	$(create_with_$(INSTALLER))

define create_with_conda
$(if $(CONDA),,$(error INSTALLER=conda: found no micromamba, mamba or conda; name one with CONDA=/path/to/it))
@echo "Fetching Python 3.11$(if $(CPU_TORCH), and the CPU build of PyTorch) from conda-forge."
$(if $(CPU_TORCH),@echo "To use a GPU later: rm -r .venv && make TORCH=cuda")
rm -rf .venv/conda
"$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/.venv/conda" --override-channels --channel conda-forge \
	python=3.11 $(CPU_TORCH)
.venv/conda/bin/python -m venv --system-site-packages .venv
endef

define create_with_pip
@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 10))' \
	|| { echo "clawfleet needs Python 3.10 or later. Install micromamba or conda, or name one with PYTHON=..."; exit 2; }
$(if $(HAS_WHEELS),,@echo "On this Python pip compiles pybullet. That needs a C++ compiler and Python's headers, and takes minutes.")
$(if $(CPU_TORCH),@echo "No GPU was found. On Linux pip's default PyTorch includes CUDA anyway: a 3 GB download.")
$(if $(CPU_TORCH)$(if $(HAS_WHEELS),,compiles),@echo "To avoid that: install micromamba or conda; then rm -r .venv && make INSTALLER=conda")
"$(PYTHON)" -m venv .venv
endef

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
