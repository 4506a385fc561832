# Every target sets up what it needs, in virtual environments inside the checkout.
PYTHON ?= python3
VENV ?= .venv
# Processes that run tests: more than the cores, since tests often wait. A selection needs no others.
JOBS ?= $(if $(ARGS),0,4)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*)

.PHONY: test test-slow test-install lint demo clean
.NOTPARALLEL:

# Each process would otherwise compile what it imports, and the idle threads of torch and numpy
# would spin on cores that other tests need.
test: lint
	$(BIN)/python -m compileall -q src tests benchmarks
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
		$(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

include $(wildcard make/*.mk)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.demo
	$(BIN)/tensorferry demo $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -m 'slow and not rdma' $(ARGS)

test-install: $(VENV)/.test
	$(BIN)/pytest -m install $(ARGS)

clean:
	rm -rf $(VENV) .venv-* build dist

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: $(VENV)/.ready $(BUILD_INPUTS)
	$(PIP) --editable '.[$*]'
	touch $@
