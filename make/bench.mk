# tensorferry beside its peers, on loopback only. It needs x86-64 Debian, and root.
BENCH_VENV := .venv-bench
BENCH_PIP := $(BENCH_VENV)/bin/python -m pip install --quiet

.PHONY: bench

bench: $(BENCH_VENV)/.tensorferry $(if $(filter vllm,$(ARGS)),.venv-engines/.tensorferry)
	tools/install-peers
	$(BENCH_VENV)/bin/python -m compileall -q src  # As pip has done for the peers.
	LOOPBACK_TIMEOUT=$${LOOPBACK_TIMEOUT:-3600} tools/loopback-only \
		$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

# NIXL's wheels ask for CUDA, which host memory does not need.
$(BENCH_VENV)/.ready:
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_PIP) torch==2.13.0
	$(BENCH_PIP) --no-deps nixl==1.5.2 nixl-cu12==1.5.2
	touch $@

$(BENCH_VENV)/.tensorferry: $(BENCH_VENV)/.ready $(BUILD_INPUTS)
	tools/install-verbs
	$(BENCH_PIP) --no-warn-conflicts --editable '.[bench]'
	touch $@
