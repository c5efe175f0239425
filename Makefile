PYTHON ?= python3
BIN := .venv/bin
# One thread a worker. glibc keeps freed tensors' memory, which it would otherwise fault in again.
TEST_ENV = OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824
# Containers often turn bytecode off, and then each process that a test starts compiles the package.
TEST_ENV += PYTHONDONTWRITEBYTECODE=

.PHONY: demo test test-lowest format

demo: .venv/installed
	$(BIN)/python train.py model=googlenet

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p zoo
	$(TEST_ENV) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow"

# The tests, with each direct dependency at its lower bound. Needs uv, and Python 3.11.
test-lowest:
	uv venv --clear --python 3.11 build/lowest
	uv pip install --python build/lowest --resolution lowest-direct -e ".[heic,onnx,parquet,timm]"
	uv pip install --python build/lowest pytest pytest-xdist scikit-learn
	$(TEST_ENV) build/lowest/bin/pytest -q -n auto --maxprocesses 8 -m "not slow"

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
