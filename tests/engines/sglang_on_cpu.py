"""SGLang's server with no GPU and none of its kernels. Takes `sglang.launch_server`'s options.

SGLang spawns its processes, and each imports this module first, so each gets the replacements.
"""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

import torch


def absent_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed.")

    return kernel


def copy_tokens(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def copy_to_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, source in enumerate(src_ptrs):
        where = dst_indices // page_size, number % layers, dst_indices % page_size
        dst_ptrs[number // layers][where] = source[src_indices]


def copy_from_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, destination in zip(src_ptrs, dst_ptrs, strict=True):
        destination[dst_indices] = source[
            src_indices // page_size, layer_id, src_indices % page_size
        ]


def convolve(inputs, state, weight, bias):
    """A causal depthwise convolution of [channels, tokens], which goes on from `state`."""
    padded = torch.cat([state, inputs], -1)
    state.copy_(padded[:, -state.shape[-1] :])
    return torch.conv1d(padded.to(weight), weight[:, None], bias, groups=len(weight))


def convolve_prompts(inputs, weight, bias, *, query_start_loc, cache_indices, conv_states, **more):
    conv_states[cache_indices[~more["has_initial_state"]]] = 0
    prompts = zip(inputs.split(query_start_loc.diff().tolist(), -1), cache_indices, strict=True)
    return torch.cat([convolve(x, conv_states[int(n)], weight, bias) for x, n in prompts], -1)


def convolve_tokens(inputs, states, weight, bias, *, conv_state_indices, activation):
    tokens = zip(inputs[..., None], conv_state_indices, strict=True)
    return torch.stack([convolve(x, states[int(n)], weight, bias)[:, 0] for x, n in tokens])


def reading_the_window_pool(attend):
    """SGLang's plain attention writes a window's own slots, but reads those of the full pool."""
    from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind

    def corrected(backend, query, output, keys, values, slots, *arguments, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
            translated = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long().ravel())
            slots = translated.view(slots.shape)
        return attend(backend, query, output, keys, values, slots, *arguments, **options)

    return corrected


def replace_kernels():
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
    cpus = ",".join(map(str, os.sched_getaffinity(0)))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = f"{cpus}|{cpus}"  # Or each rank needs a NUMA node.
    sys.path.append(str(Path(sys.prefix, "sglang-server")))  # From tools/install-engines.
    sys.modules["vllm"] = None  # SGLang would use its kernels.
    for name in ("sgl_kernel", "sgl_kernel.mamba", "torchvision._meta_registrations"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__getattr__ = absent_kernel
    for name in "fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu":
        setattr(torch.ops.sgl_kernel, name, absent_kernel(name))

    from sglang.srt.layers.attention.mamba import causal_conv1d
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Plain
    from sglang.srt.mem_cache.pool_host import common, mamba, mha

    Plain._run_sdpa_forward_extend = reading_the_window_pool(Plain._run_sdpa_forward_extend)
    Plain._run_sdpa_forward_decode = reading_the_window_pool(Plain._run_sdpa_forward_decode)
    # Those of LFM2, the one model with a recurrent state that needs no other kernel.
    causal_conv1d.causal_conv1d_fn = convolve_prompts
    causal_conv1d.causal_conv1d_update = convolve_tokens
    common._cuda_host_register = lambda *_, **__: None
    mha.transfer_kv_direct = copy_tokens
    for pool in mha, mamba:
        pool.transfer_kv_all_layer_direct_lf_pf = copy_to_pages
        pool.transfer_kv_per_layer_direct_pf_lf = copy_from_pages


def main():
    runpy.run_module("sglang.launch_server", run_name="__main__")


replace_kernels()
if __name__ == "__main__":
    main()
