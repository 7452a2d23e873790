# Every target sets up what it needs, so each works in a fresh checkout.
PYTHON ?= python3
BIN := .venv/bin
CASES ?= 20000
SEED ?= 0

.PHONY: demo test test-gpu test-safety test-arm test-versions lint format bench results clean

demo: .venv/.has-demo
	$(BIN)/python examples/deblur.py
	$(BIN)/python examples/digits.py

test: lint test-gpu
	$(BIN)/pytest -q --ignore tests/gpu -n auto --maxprocesses 4 --dist loadfile

# On the real device if there is one; else on CPU tensors and in Triton's interpreter.
test-gpu: .venv/.has-dev
	$(BIN)/pytest -q -rs tests/gpu

# Random cases beside protected pages: make test-safety CASES=500 SEED=7000 LANES=16
test-safety: .venv/.has-dev
	PYTHONPATH=tests OPENBLAS_NUM_THREADS=1 $(BIN)/python -m cpu.safety_run \
		--cases $(CASES) --seed $(SEED) $(if $(LANES),--lanes $(LANES))

# Emulation is many times slower, so only the kernel language, the pool and a sample of each kernel.
ARM_TESTS ?= tests/jit/test_language.py tests/jit/test_pool.py tests/cpu/test_safety.py

test-arm: .venv-arm/.ready
	OPENBLAS_NUM_THREADS=1 .venv-arm/python -m pytest -q -rs $(ARM_TESTS)

# The adapters on the oldest and the newest PyTorch and JAX. REUSE=1 keeps existing environments.
VERSIONS_DIR ?= .venv-versions

test-versions:
	$(PYTHON) tools/check_versions.py --folder $(VERSIONS_DIR) $(if $(REUSE),--reuse) $(ARGS)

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

# Measure, save under docs/results and rewrite the tables: make results ARGS="suite blurs"
results: .venv/.has-dev .venv/.has-rivals
	$(BIN)/python benchmarks/record.py $(ARGS)

clean:
	rm -rf out build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not wait for PyTorch and JAX.
.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

.venv-arm/.ready: pyproject.toml tools/arm_python.py | $(BIN)/python
	$(BIN)/python tools/arm_python.py .venv-arm
	touch $@
