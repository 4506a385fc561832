"""A tiny model of each family that vLLM runs on a CPU, with seeded random weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

TOKENS = [7 * number % 509 for number in range(300)]
WINDOW = 64

# tools/install-engines compiles attention for heads of 64 and 128 only.
_SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SMALL |= {"max_position_embeddings": 2048, "initializer_range": 0.08, "tie_word_embeddings": False}
_ALTERNATING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_NEMOTRON_H = {"layers_block_type": ["mamba", "attention", "mlp", "mamba", "attention"]}
_NEMOTRON_H |= {"num_hidden_layers": 5, "mamba_num_heads": 8, "ssm_state_size": 16, "n_groups": 2}


class Family(NamedTuple):
    build: Callable  # Saves the model in a folder, and returns it.
    options: tuple[str, ...] = ()  # For `vllm serve`, after servers.OPTIONS.


def greedy(model, prompt=TOKENS, count=8):
    """How transformers continues the prompt: the tokens, and the log-probability of each."""
    tokens, logprobs = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            best = (
                model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
            )
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
    return tokens[-count:], logprobs


def _build(kind, settings, folder):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    _lengthen_memory(model)
    model.save_pretrained(folder)
    return model


def _lengthen_memory(model):
    """As initialised, a recurrent state fades within a few tokens, so a lost one would not show."""
    for name, weights in model.named_parameters():
        if name.endswith(".A_log"):
            weights.data.uniform_(-6, -4)
        elif name.endswith(".dt_bias"):
            weights.data.fill_(-1)
        elif name.endswith(".conv1d.weight"):
            weights.data.normal_(0, 0.5)


def _family(kind, options="", **settings):
    return Family(partial(_build, kind, settings), tuple(options.split()))


FAMILIES = {
    "gemma3": _family("gemma3_text", query_pre_attn_scalar=64, **_ALTERNATING),
    "qwen3_next": _family(
        "qwen3_next",
        "--dtype bfloat16",  # The CPU's gated delta net takes nothing else.
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        mlp_only_layers=[0, 1, 2],  # vLLM needs one layer with experts.
        num_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
    ),
    "nemotron_h": _family("nemotron_h", **_NEMOTRON_H),
    "llama": _family("llama"),
    "gpt_oss": _family("gpt_oss", num_local_experts=2, num_experts_per_tok=2, **_ALTERNATING),
    "deepseek_mla": _family(
        "deepseek_v2",
        # With its custom CPU operations, vLLM runs this model wrongly. With AMX it would pick
        # kernels that are not built.
        '--compilation-config {"custom_ops":["none"]} --attention-backend CPU_MLA',
        num_key_value_heads=4,
        first_k_dense_replace=4,
    ),
    "mistral": _family("mistral", sliding_window=WINDOW),
    "llama4": _family(
        "llama4_text",
        attention_chunk_size=128,
        no_rope_layer_interval=2,
        intermediate_size_mlp=256,
        num_local_experts=2,
    ),
    "mamba2": _family(
        "mamba2",
        "--enable-prefix-caching",  # It is off by default for a model with no attention.
        num_heads=8,
        state_size=16,
        n_groups=1,
        intermediate_size=512,  # vLLM takes this for the mixer's width.
    ),
}
