PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: run test lint

run: .venv/run
	$(BIN)/sb3-sca run quadrotor

test: .venv/test
	$(BIN)/pytest -n 2

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/run: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

# Box2D has no wheel for this Python, and its source doesn't declare that it needs SWIG.
.venv/box2d: .venv/run
	$(BIN)/pip install -c constraints.txt setuptools swig
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install -c constraints.txt --no-build-isolation box2d-py
	touch $@

.venv/test: .venv/box2d

.venv/test .venv/lint: .venv/%: .venv/run
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@
