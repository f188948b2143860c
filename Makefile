PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --build-constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test quick lint constraints

demo: .venv/.demo
	$(BIN)/perseo-cv demo

test: .venv/.dev
	$(PYTEST) -rs

quick: .venv/.dev
	$(PYTEST) -q -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the latest releases that pyproject.toml allows, and those of the build backend.
constraints:
	$(PYTHON) -m venv --clear --upgrade-deps build/constraints
	build/constraints/bin/python -m pip install --quiet --only-final :all: ".[dev]" hatchling editables
	build/constraints/bin/python -m pip freeze --exclude perseo-cv >constraints.txt
	rm -r build/constraints

.venv/.created: .python-version
	$(PYTHON) -m venv --clear --upgrade-deps .venv
	touch $@

.venv/.demo: pyproject.toml constraints.txt .venv/.created
	$(INSTALL) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt .venv/.created
	$(INSTALL) --editable ".[dev]"
	touch $@
