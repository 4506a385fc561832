# verl pins its own transformers and tensordict, so it has an environment of its own.
VERL_VENV := .venv-verl

.PHONY: test-verl

test-engines: test-verl

test-verl: $(VERL_VENV)/.test
	tools/loopback-only $(VERL_VENV)/bin/pytest -m engines tests/engines/test_verl.py $(ARGS)

$(VERL_VENV)/.ready:
	$(PYTHON) -m venv $(VERL_VENV)
	$(VERL_VENV)/bin/python -m pip install --quiet torch==2.13.0
	$(VERL_VENV)/bin/python -m pip install --quiet torch==2.13.0 verl==0.9.1 ray==2.61.0 \
		fastapi uvicorn hypothesis pytest pytest-timeout
	touch $@

$(VERL_VENV)/.test: $(VERL_VENV)/.ready $(BUILD_INPUTS)
	$(VERL_VENV)/bin/python -m pip install --quiet --editable .
	touch $@
