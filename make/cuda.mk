.PHONY: test-gpu bench-gpu gpu-is-here

# These need no network once the environment is made. The tests that use torch on the GPU skip
# unless that environment has its CUDA build.
test-gpu: gpu-is-here
	$(BIN)/pytest -m 'gpu and not slow' $(ARGS)

bench-gpu: gpu-is-here
	$(BIN)/python -m benchmarks.cuda $(ARGS)

gpu-is-here: $(VENV)/.test
	$(BIN)/python -c 'from tensorferry.cli.gpus import gpu_names; print(*gpu_names(), sep="\n")'
