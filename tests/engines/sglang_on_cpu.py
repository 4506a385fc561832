"""SGLang's server with no GPU and none of its kernels. Takes `sglang.launch_server`'s options.

SGLang spawns its processes, and each imports this module first, so each gets the replacements.
"""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType


def absent_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed.")

    return kernel


def copy_tokens(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def replace_kernels():
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
    sys.path.append(str(Path(sys.prefix, "sglang-server")))  # From tools/install-engines.
    sys.modules["vllm"] = None  # SGLang would use its kernels.
    for name in ("sgl_kernel", "torchvision._meta_registrations"):
        sys.modules[name] = ModuleType(name)
    sys.modules["sgl_kernel"].__getattr__ = absent_kernel

    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *_, **__: None
    mha.transfer_kv_direct = copy_tokens


replace_kernels()
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
