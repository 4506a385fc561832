# Traffic while processes are killed and stopped at random. `make test` has a small cast, for 30 s.
SOAK_SECONDS ?= 600
SOAK_RDMA_SECONDS ?= 120
SOAK_FAULTS ?= 500
SOAK_SEED ?= 0

.PHONY: soak soak-fleet soak-rdma

soak: directory $(VENV)/.test
	SOAK_SECONDS=$(SOAK_SECONDS) SOAK_SEED=$(SOAK_SEED) $(BIN)/pytest -m slow -s tests/soak/test_soak.py $(ARGS)

# Five hosts with copies, behind Sentinel. It needs root.
soak-fleet: directory $(VENV)/.test
	SOAK_FAULTS=$(SOAK_FAULTS) SOAK_SEED=$(SOAK_SEED) $(BIN)/pytest -m slow -s tests/soak/test_fleet.py $(ARGS)

# In the guest of `make test-rdma`, which needs x86-64 Debian.
soak-rdma: verbs
	$(BIN)/pytest -qq --collect-only -m rdma tests/soak >/dev/null
	SOFT_ROCE_TIMEOUT=$$(($(SOAK_RDMA_SECONDS) + 600)) tools/with-soft-roce env \
		SOAK_SECONDS=$(SOAK_RDMA_SECONDS) SOAK_SEED=$(SOAK_SEED) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p pytest_timeout -p no:cacheprovider -m rdma -s tests/soak $(ARGS)
