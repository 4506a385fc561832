# TransferQueue needs Ray, so it has an environment of its own, and runs on loopback only.
TQ_VENV := .venv-transfer-queue

.PHONY: test-transfer-queue

test-transfer-queue: $(TQ_VENV)/.test
	LOOPBACK_TIMEOUT=1200 tools/loopback-only \
		$(TQ_VENV)/bin/pytest -m engines tests/engines/test_transfer_queue.py $(ARGS)

$(TQ_VENV)/.ready:
	$(PYTHON) -m venv $(TQ_VENV)
	$(TQ_VENV)/bin/python -m pip install --quiet torch==2.13.0
	$(TQ_VENV)/bin/python -m pip install --quiet TransferQueue==0.1.11 ray==2.61.0 \
		hypothesis pillow pytest pytest-timeout
	touch $@

$(TQ_VENV)/.test: $(TQ_VENV)/.ready $(BUILD_INPUTS)
	$(TQ_VENV)/bin/python -m pip install --quiet --editable .
	touch $@
