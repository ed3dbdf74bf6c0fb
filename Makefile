# Each target sets up .venv itself. TORCH pins the version for these commands only.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
TWIN_TESTS := tests/region tests/tape tests/contract tests/restore tests/compile/test_purity.py \
	tests/fuzz/test_programs.py::test_any_rematerialized_program_matches_the_plain_loop

.PHONY: demo test test-twin test-slow test-simulator test-ecosystem test-gpu lint benchmark

demo: $(VENV)/.has-examples
	$(BIN)/python examples/distillation.py

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "not ecosystem and not slow"

test-twin: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --twin $(TWIN_TESTS) -m "not slow"

test-slow: $(VENV)/.has-test
	$(BIN)/python -m pytest -m "slow and not ecosystem"

test-simulator: $(VENV)/.has-test
	OMP_NUM_THREADS=1 FUZZ_CASES=100 $(BIN)/python -m pytest -n 2 --dist loadfile --simulator \
		-o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true \
		-m "(anywhere or gpu or simulator) and not slow"
	$(BIN)/python -m pytest --simulator --twin tests/simulator/test_streams.py

test-ecosystem: $(VENV)/.has-test $(VENV)/.has-ecosystem
	TRITON_INTERPRET=1 $(BIN)/python -m pytest -m ecosystem

test-gpu: $(VENV)/.has-test
	$(BIN)/python -m tests.gpu_report

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror checkpointing/_native/csrc/*
	CHECKPOINTING_CXXFLAGS="-O0 -Wall -Wextra -Werror" $(BIN)/python -m checkpointing build

benchmark: $(VENV)/.has-equinox $(VENV)/.has-examples $(VENV)/.has-ecosystem
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.first_call
	$(BIN)/python -m benchmarks.kinds
	$(BIN)/python -m benchmarks.rewrites
	$(BIN)/python -m benchmarks.budgets
	$(BIN)/python -m benchmarks.transforms
	$(BIN)/python -m benchmarks.regions
	$(BIN)/python -m benchmarks.rematerialize
	$(BIN)/python -m benchmarks.curves --plot docs/budgets.png
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.libraries

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
