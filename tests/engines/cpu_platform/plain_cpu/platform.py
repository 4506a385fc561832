"""vLLM's runner for CPUs that have no Triton, on x86, with the kernels of tools/install-engines."""

import importlib.util
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)

    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(importlib.util.find_spec("vllm._C_AVX2").origin)
