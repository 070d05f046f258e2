# Every target sets up .venv first, with the versions in constraints.txt.

PYTHON ?= python3
CONFIG ?= ppo.yaml
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# Two workers with a thread each: the tests' networks are too small to gain from more threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2
# The lowest versions that pyproject.toml allows, beside packages that need older ones than we pin.
LOWEST := .venv-lowest
LOWEST_PYTHON ?= python3.12
# An older requests works, but warns of the present chardet.
NEIGHBOURS := "gymnax>=1.1" "mani_skill>=3.0.1" "supersuit>=3.11" "flask>=2.3,<3" "requests>=2.33"

.PHONY: train test test-lowest test-slow lint docs benchmark dev

train: $(VENV)/core.installed
	$(BIN)/python -m rl_lightning fit --config $(CONFIG) $(ARGS)

test: dev
	$(PYTEST) $(ARGS)

test-slow: dev
	$(PYTEST) -m slow $(ARGS)

test-lowest: $(LOWEST)/installed
	$(subst $(BIN),$(LOWEST)/bin,$(PYTEST)) -m "not slow or neighbour" $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning, such as a broken link, fails the build. To read it: .venv/bin/mkdocs serve
docs: dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build

benchmark: dev
	$(BIN)/python -m benchmarks.default_run
	$(BIN)/python -m benchmarks.speed $(ARGS)

dev: $(VENV)/dev.installed

$(VENV)/core.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/core.installed

$(LOWEST)/installed: pyproject.toml
	$(LOWEST_PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install uv
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct \
		--editable ".[dev]" --requirements pyproject.toml --extra dev $(NEIGHBOURS)
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
