# Every target sets up what it needs, in virtual environments inside the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/verbs/*)

.PHONY: test test-slow test-install lint demo bench bench-kv bench-store bench-files clean
.NOTPARALLEL:

test: lint
	$(BIN)/pytest $(ARGS)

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

bench: bench-kv bench-store bench-files bench-prefix bench-queue bench-rdma

bench-store: $(VENV)/.test .venv-store/.ready
	LOOPBACK_TIMEOUT=1800 tools/loopback-only $(BIN)/python -m benchmarks.store --peers .venv-store $(ARGS)

bench-files: $(VENV)/.test
	$(BIN)/python -m benchmarks.files

bench-kv: $(VENV)/.test .venv-nixl/.ready
	tools/loopback-only $(BIN)/python -m benchmarks.handoff --nixl .venv-nixl/bin/python $(ARGS)

clean:
	rm -rf $(VENV) .venv-* build dist

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: $(VENV)/.ready $(BUILD_INPUTS)
	$(PIP) --editable '.[$*]'
	touch $@

# NIXL's wheels ask for torch and CUDA, which host memory does not need.
.venv-nixl/.ready:
	$(PYTHON) -m venv .venv-nixl
	.venv-nixl/bin/python -m pip install --quiet numpy
	.venv-nixl/bin/python -m pip install --quiet --no-deps nixl==1.5.2 nixl-cu12==1.5.2
	touch $@

.venv-store/.ready:
	$(PYTHON) -m venv .venv-store
	.venv-store/bin/python -m pip install --quiet numpy ray==2.61.0 redis hiredis \
		mooncake-transfer-engine-non-cuda==0.3.13.post1
	touch $@
