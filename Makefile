PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest -q -n auto --maxprocesses 8 --dist loadfile
# The oldest Triton that is supported, with a torch that allows it.
INSTALL := $(BIN)/pip install -q -e '.[dev]' triton==3.6.0

.PHONY: demo test test-slow test-newest lint

demo: $(VENV)/.ready
	mkdir -p build
	$(BIN)/tritonize optimize examples/softmax.py -o build/softmax_triton.py

test: $(VENV)/.ready
	$(BIN)/$(PYTEST) -m "not slow"

# Compiling all that is shipped for every target, a real Ray cluster, the longest reductions,
# and the checker's zoo, hangs and crashes.
test-slow: $(VENV)/.ready
	TRITONIZE_EVERY_TARGET=1 $(BIN)/$(PYTEST) -m slow

# Both kinds on the newest torch and Triton that pip resolves.
test-newest: $(VENV)-newest/.ready
	$(VENV)-newest/bin/$(PYTEST)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without a GPU, try first for a CPU build of torch: it is small, and pins no Triton.
$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	(! command -v nvidia-smi && $(INSTALL) torch==2.13.0) >/dev/null 2>&1 || $(INSTALL)
	touch $@

$(VENV)-newest/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install -q -e '.[dev]'
	touch $@
