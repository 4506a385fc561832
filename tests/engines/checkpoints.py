"""Weights to update an engine with."""

import json
import shutil

import torch


def negated(model, folder):
    """A copy of a checkpoint that gives the same text, but every cached value's sign is flipped."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    weights = load_file(f"{model}/model.safetensors")
    for name, tensor in weights.items():
        if "v_proj" in name or "o_proj" in name:
            tensor.neg_()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def value_adapter(folder, sign):
    """A LoRA adapter for SmolLM2-135M that changes its first layer's values."""
    from safetensors.torch import save_file

    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.eye(8, 576), name.format("B"): sign * torch.eye(192, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
