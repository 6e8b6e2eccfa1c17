PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test gpu lint format

serve: .venv/serving
	$(BIN)/tierserve serve $(MODEL) $(ARGS)

# Threads that spin while they wait would starve the other worker.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

gpu: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 15 tests/gpu tests/test_tune_gpu.py
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/serving .venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(findstring installed,$@),[dev])'
	touch $@
