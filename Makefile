# Everything installs into .venv. To choose a torch build: make demo TORCH="torch==2.11.0"
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Nothing is compiled ahead, so Python has to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs gpu install

demo: .venv/installed
	$(BIN)/coarsefine demo --out runs/demo --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-all: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# Each command is ended after so many seconds, and together they stay under ten minutes.
WITHIN := timeout --foreground --verbose --signal=KILL
gpu: .venv/installed-dev
	$(WITHIN) 40 $(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'There is no CUDA device.'"
	COARSEFINE_TEST_CUDA=1 $(WITHIN) 70 $(BIN)/pytest -q tests/executors/test_cuda.py
	$(WITHIN) 60 $(BIN)/coarsefine doctor
	$(WITHIN) 420 $(BIN)/python -m benchmarks gpu --out gpu.json

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable .
	touch $@

# uv installs the many tools in a third of pip's time. torch comes from pip, as above.
.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch .venv/installed $@
