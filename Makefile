PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	rm -rf runs/demo
	$(BIN)/fas-jax sweep --flagfile=experiments/flags/demo.cfg
	$(BIN)/fas-jax sweep --flagfile=experiments/flags/demo_munich.cfg

test: .venv/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses=4 --dist=worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
