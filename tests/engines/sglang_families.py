"""A tiny model of each kind of cache that SGLang runs on a CPU."""

from tests.engines.families import _ALTERNATING, FAMILIES, _family

MODELS = {
    "llama": FAMILIES["llama"],
    # SGLang skips this family's head, so it must be tied.
    "gemma3": _family(
        "gemma3_text", query_pre_attn_scalar=64, tie_word_embeddings=True, **_ALTERNATING
    ),
    "lfm2": _family(
        "lfm2",
        "--page-size 1 --disable-overlap-schedule --max-mamba-cache-size 32",
        layer_types=["conv", "full_attention"] * 2,
    ),
}
