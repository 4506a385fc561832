"""Whether a published version fits a model, by the checkpoint that the model was loaded from.

SGLang's models skip names that they do not know, and may take part of a tensor that is too large.
"""

from collections.abc import Collection

from tensorferry.errors import LayoutMismatch
from tensorferry.files.weights import Weights

_CONVERTED = {"float16", "bfloat16", "float32"}  # A loader's copy casts between these.
_TIED = "lm_head.weight"


def check_fit(version: Weights, checkpoint: Weights, modules: Collection[str], tied: bool) -> None:
    """`modules` names the model's. If its embeddings are `tied`, either side may lack its head."""
    names, optional = set(version), {_TIED} if tied else set()
    if unknown := sorted(names - set(checkpoint) - optional):
        raise LayoutMismatch(f"The model's checkpoint has no {_some(unknown)}.")
    absent = (name for name in checkpoint if name not in names and name not in optional)
    if needed := sorted(name for name in absent if _is_loaded(name, modules)):
        raise LayoutMismatch(f"The version lacks {_some(needed)}.")
    for name in sorted(names.intersection(checkpoint)):
        ours, theirs = version.info(name), checkpoint.info(name)
        is_same_kind = ours.dtype == theirs.dtype or {ours.dtype, theirs.dtype} <= _CONVERTED
        if ours.shape != theirs.shape or not is_same_kind:
            raise LayoutMismatch(
                f"Tensor {name!r} is {ours.dtype} {ours.shape} in the version, but "
                f"{theirs.dtype} {theirs.shape} in the model's checkpoint."
            )


def _is_loaded(name: str, modules: Collection[str]) -> bool:
    """A checkpoint may also have a draft's layers, and buffers that the model computes.

    Its last module may be fused with others in the model, and so only the one above counts.
    """
    return ".".join(name.split(".")[:-2]) in modules and "rotary_emb." not in name


def _some(names: list[str]) -> str:
    return f"tensor {names[0]!r}" + (f", and {len(names) - 1:,} more" if names[1:] else "")
