# Real verbs, on Soft-RoCE devices in an emulated guest. It needs x86-64 Debian, and root or sudo.
.PHONY: test-rdma test-rdma-slow verbs

# The guest cannot keep what it compiles, so the host collects the tests first.
test-rdma: verbs
	$(BIN)/pytest -qq --collect-only -m rdma tests/rdma >/dev/null
	tools/with-soft-roce env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENBLAS_NUM_THREADS=1 \
		$(BIN)/pytest -p pytest_timeout -p no:cacheprovider -m 'rdma and not slow' tests/rdma $(ARGS)

# Those that take minutes under emulation, such as with the double of CUDA's driver.
test-rdma-slow:
	SOFT_ROCE_TIMEOUT=1500 $(MAKE) test-rdma ARGS="-m 'rdma and slow'"

verbs: $(VENV)/.test
	$(BIN)/python -c 'import tensorferry._verbs' 2>/dev/null || \
		{ tools/install-verbs && $(PIP) --editable '.[test]'; }
