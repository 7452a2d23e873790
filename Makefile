# Every target sets up what it needs, so each works in a fresh checkout.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint format bench clean

demo: .venv/.has-demo
	$(BIN)/python examples/deblur.py
	$(BIN)/python examples/digits.py

test: lint test-gpu
	$(BIN)/pytest -q --ignore tests/gpu

# On the real device if there is one; else on CPU tensors and in Triton's interpreter.
test-gpu: .venv/.has-dev
	$(BIN)/pytest -q -rs tests/gpu

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Pass flags through ARGS: make bench ARGS="--only grouped --peers torch"
bench: .venv/.has-dev
	$(BIN)/convgrad bench --json out/bench.json --chart out/bench.png $(ARGS)

clean:
	rm -rf out build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not wait for PyTorch and JAX.
.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
