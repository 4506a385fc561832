# A real directory server, and hosts in network namespaces. Ray runs on loopback only.
RAY_VENV := .venv-ray

.PHONY: directory test-ray

test test-slow: directory
test-engines: test-ray

directory:
	tools/install-directory

test-ray: directory $(RAY_VENV)/.test
	tools/loopback-only $(RAY_VENV)/bin/pytest -m engines tests/engines/test_ray.py $(ARGS)

$(RAY_VENV)/.test: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/python -m pip install --quiet --editable '.[ray]' ray==2.61.0 \
		hypothesis pytest pytest-timeout
	touch $@
