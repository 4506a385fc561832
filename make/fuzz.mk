# Each harness of tests/fuzz in turn, on one core. Corpora and failing inputs stay in build/fuzz.
FUZZ_SECONDS ?= 60
HARNESSES ?= $(shell $(PYTHON) -c 'from tests.fuzz import HARNESSES; print(*HARNESSES)')

.PHONY: fuzz

fuzz: $(VENV)/.fuzz
	for harness in $(HARNESSES); do \
		OPENBLAS_NUM_THREADS=1 timeout -k 10 $$(($(FUZZ_SECONDS) + 120)) \
			$(BIN)/python -m tests.fuzz $$harness -max_total_time=$(FUZZ_SECONDS) $(ARGS) || exit; \
	done

$(VENV)/.fuzz: $(VENV)/.test
	$(PIP) atheris
	touch $@
