def register():
    return "plain_cpu.platform.PlainCpuPlatform"


def add_kernels():
    import torch

    from plain_cpu import mamba

    mamba.install()
    # With these instructions, a gated delta net would call a convolution that is not built.
    torch.cpu._is_avx512_bf16_supported = lambda: False
