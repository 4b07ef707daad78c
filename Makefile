PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

.PHONY: test test-shared test-slow lint demo protos

test: .venv/.dev
	$(BIN)/pytest -n $(JOBS)

# These tests read the data sets in ../shared.
test-shared: .venv/.dev
	$(BIN)/pytest -n $(JOBS) -m shared

test-slow: .venv/.dev
	$(BIN)/pytest -n $(JOBS) -m "slow and not shared"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.run
	$(BIN)/python examples/demo.py

protos: .venv/.dev
	$(BIN)/python -m protos.generate
	buf=$$($(BIN)/python -c 'from tests.support.programs import program; print(program("buf"))') \
		&& cd clients/go && CGO_ENABLED=0 "$$buf" generate --timeout=0

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Moorage needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[dev]"
	touch $@ .venv/.run
