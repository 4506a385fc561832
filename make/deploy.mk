# The manifests and alert rules in deploy/. `make test` has all of their tests but for real vLLM's.
.PHONY: promtool test-deploy

test: promtool
test-engines: test-deploy

promtool: $(VENV)/.test
	tools/install-promtool $(BIN)

test-deploy: directory .venv-engines/.tensorferry
	.venv-engines/bin/python -m pip install --quiet 'valkey>=6.1'
	LOOPBACK_TIMEOUT=1800 tools/loopback-only .venv-engines/bin/pytest -m engines \
		tests/deploy/test_serving.py $(ARGS)
