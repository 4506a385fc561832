# Real vLLM and SGLang, and their routers, on the CPU and on loopback.
ENGINES := .venv-engines

.PHONY: test-engines test-serving test-sglang bench-serving

test-engines: test-serving test-sglang test-transfer-queue

test-serving: $(ENGINES)/.tensorferry
	LOOPBACK_TIMEOUT=3600 tools/loopback-only $(ENGINES)/bin/pytest -m engines \
		tests/engines/test_vllm*.py $(ARGS)

test-sglang: $(ENGINES)/.tensorferry
	LOOPBACK_TIMEOUT=3600 tools/loopback-only $(ENGINES)/bin/pytest -m engines \
		tests/engines/test_sglang*.py $(ARGS)

bench-serving: $(ENGINES)/.tensorferry
	LOOPBACK_TIMEOUT=3600 tools/loopback-only $(ENGINES)/bin/python -m benchmarks.serving $(ARGS)

$(ENGINES)/.ready: tools/install-engines
	PYTHON=$(PYTHON) tools/install-engines $(ENGINES)
	$(ENGINES)/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct \
		--include '*.json' --include '*.safetensors' --include '*.txt'
	touch $@

$(ENGINES)/.tensorferry: $(ENGINES)/.ready $(BUILD_INPUTS)
	$(ENGINES)/bin/python -m pip install --quiet --no-warn-conflicts --editable .
	touch $@
