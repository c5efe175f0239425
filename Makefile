PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest format

demo: .venv/installed
	$(BIN)/python train.py model=googlenet

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p zoo
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

# The tests, with each direct dependency at its lower bound. Needs uv, and Python 3.11.
test-lowest:
	uv venv --clear --python 3.11 build/lowest
	uv pip install --python build/lowest --resolution lowest-direct -e ".[heic,onnx,parquet,timm]"
	uv pip install --python build/lowest pytest pytest-xdist scikit-learn
	OMP_NUM_THREADS=1 build/lowest/bin/pytest -q -n auto --maxprocesses 8 -m "not slow"

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i ops/csrc/* tests/ops/emulator/*.h

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/installed
