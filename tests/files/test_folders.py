"""Checkpoint folders as people have them.

A folder is described by a dict. A safetensors file is text such as "a1 b1": tensors a and b, each
holding 1. An index is a list of the files whose tensors it names, or its own weight_map.
"""

import json
import os

import numpy as np
import pytest
import safetensors.numpy

from tensorferry import Corrupt, load, save

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MTP, ADAPTER = "mtp.safetensors", "adapter_model.safetensors"
MISTRAL, DIFFUSERS = "consolidated.safetensors", "diffusion_pytorch_model"
ONE, TWO = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
SHARDS = {ONE: "a1", TWO: "b1"}
SHARDED = SHARDS | {INDEX: [ONE, TWO]}
LOST = {INDEX: {"a": ONE, "b": TWO}}
THREE = {f"model-0000{n}-of-00003.safetensors": f"{t}9" for n, t in enumerate("abc", 1)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
VARIANTS = {
    "current": ("{}.fp16-0000{}-of-00002.safetensors", "{}.safetensors.index.fp16.json"),
    "mixed": ("{}-0000{}-of-00002.fp16.safetensors", "{}.safetensors.index.fp16.json"),
    "older": ("{}-0000{}-of-00002.fp16.safetensors", "{}.safetensors.fp16.index.json"),
    "hub": ("{}.fp16-0000{}-of-00002.safetensors", "{}.fp16.safetensors.index.json"),
}


def tensors_of(text):
    return {word[0]: np.full(3, int(word[1:])) for word in text.split()}


def make(folder, files, *, in_order=False):
    """With `in_order`, each file is a minute newer than the last. Otherwise all are of one age."""
    for number, (name, content) in enumerate(files.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = {tensor: file for file in content for tensor in tensors_of(files[file])}
        if isinstance(content, dict):
            content = json.dumps({"weight_map": content}).encode()
        if isinstance(content, str):
            content = safetensors.numpy.save(tensors_of(content))
        path.write_bytes(content)
        os.utime(path, (0, 60 * number * in_order))
    return folder


def found(path):
    return " ".join(f"{name}{tensor[0]}" for name, tensor in sorted(load(path).items()))


def variant(spelling, stem):
    shard, index = VARIANTS[spelling]
    shards = {shard.format(stem, 1): "a2", shard.format(stem, 2): "b2"}
    return shards | {index.format(stem): list(shards)}


WHOLE = {
    "an extra file": ({SINGLE: "a1", MTP: "m1", INDEX: [SINGLE, MTP]}, "a1 m1"),
    "shards and an extra file": (SHARDS | {MTP: "m1", INDEX: [ONE, TWO, MTP]}, "a1 b1 m1"),
    "the index picks a copy": (SHARDS | {MTP: "a2 m1", INDEX: [MTP, ONE, TWO]}, "a1 b1 m1"),
    "a subfolder": ({SINGLE: "a1", "mtp/w": "m1", INDEX: [SINGLE, "mtp/w"]}, "a1 m1"),
    "an index of one file": ({SINGLE: "a1", INDEX: {"a": SINGLE, "z": f"./{SINGLE}"}}, "a1"),
    "a stale index": (LOST | {SINGLE: "a2 b2"}, "a2 b2"),
    "a stale index and extra file": ({SINGLE: "a2", MTP: "m1", INDEX: {"a": ONE, "m": MTP}}, "a2"),
    "a merged extra file": ({SINGLE: "a2 m2", INDEX: {"a": SINGLE, "m": MTP}}, "a2 m2"),
    "a stale index and shard": (LOST | {ONE: "a1", SINGLE: "a2 b2"}, "a2 b2"),
    "stale shards, no index": (SHARDS | {SINGLE: "a2 b2"}, "a2 b2"),
    "stale shards of another count": (THREE | SHARDED, "a1 b1"),
    "both forms of one model": (SHARDED | {SINGLE: "a1 b1"}, "a1 b1"),
    "shards that were not pulled": (LOST | {ONE: LFS, TWO: LFS, SINGLE: "a1 b1"}, "a1 b1"),
    "an empty index": ({SINGLE: "a1", INDEX: b""}, "a1"),
    "Mistral": (SHARDED | {MISTRAL: "w1"}, "a1 b1"),
    "Mistral, no index": (SHARDS | {MISTRAL: "w1"}, "a1 b1"),
    "Mistral in shards": (
        {"consolidated-1-of-1.safetensors": "w1"}
        | {f"{MISTRAL}.index.json": ["consolidated-1-of-1.safetensors"], "lora.safetensors": "l1"},
        "w1",
    ),
    "Mistral alone": ({MISTRAL: "w1", "params.json": b"{}"}, "w1"),
    "side files": ({SINGLE: "a1", ADAPTER: "l1", "optimizer.safetensors": "o1"}, "a1"),
    "an adapter": ({ADAPTER: "l1", "training_args.bin": b""}, "l1"),
    "an adapter's parts": ({ADAPTER: "l1", "new_embeddings.safetensors": "e1"}, "e1 l1"),
    "a variant and an adapter": ({"model.fp16.safetensors": "a2", ADAPTER: "l1"}, "a2"),
    "diffusers": ({f"{DIFFUSERS}{v}.safetensors": t for v, t in [("", "a1"), (".x", "a2")]}, "a1"),
    "another name": ({"unet.safetensors": "a1", "unet.fp16.safetensors": "a2"}, "a1"),
    "a file a layer": ({f"{n}.safetensors": f"{n[-1]}1" for n in ("model.a", "model.b")}, "a1 b1"),
    "shards and an extra file, no index": (SHARDS | {MTP: "m1"}, "a1 b1 m1"),
    "numbered from 0": ({f"m-{n}-of-2.safetensors": f"{t}1" for n, t in enumerate("ab")}, "a1 b1"),
    "from 0 to the count": (SHARDS | {"model-00000-of-00002.safetensors": "c1"}, "a1 b1 c1"),
    "macOS": (SHARDED | {f"._{name}": b"\0\5\26\7" for name in (*SHARDED, SINGLE)}, "a1 b1"),
    "an abandoned download": (SHARDED | {f"{SINGLE}.part": b"", f"{ONE}.part": b""}, "a1 b1"),
    "a folder with the suffix": ({"x.safetensors/y": b"", "w.safetensors": "a1"}, "a1"),
    "named by the config": (
        {
            SINGLE: "a1",
            MISTRAL: "w1",
            "config.json": b'{"transformers_weights": "%s"}' % MISTRAL.encode(),
        },
        "w1",
    ),
    "a config that is not JSON": ({SINGLE: "a1", "config.json": LFS}, "a1"),
}
REFUSED = {
    "a lost extra file": ({SINGLE: "a1", INDEX: {"a": SINGLE, "m": MTP}}, f"'{MTP}' is missing"),
    "an absent tensor": (SHARDS | {INDEX: {"a": ONE, "b": TWO, "c": TWO}}, "'c' is not in"),
    "a moved tensor": (SHARDS | {INDEX: {"a": TWO, "b": ONE}}, "'a' is not in.*different saves"),
    "an index of nothing": (SHARDS | {INDEX: {}}, "names no tensors"),
    "an unreadable index": ({SINGLE: "a1", MTP: "m1", INDEX: b"{"}, "JSON is not valid"),
    "two saves": (SHARDED | {SINGLE: "a1 b2"}, f"differ.*'{SINGLE}', '{INDEX}'"),
    "two saves, one smaller": (SHARDED | {SINGLE: "a1"}, "differ"),
    "a stale extra file": ({SINGLE: "a2 m2", MTP: "m1", INDEX: [SINGLE, MTP]}, "differ"),
    "two saves, no index": (SHARDS | THREE, "several saves.*of-00002.*of-00003"),
    "an index of other shards": (LOST | THREE, "is missing.*of-00003.*remove the index"),
    "only the other format": (LOST | {MISTRAL: "w1"}, f"is missing.*name it: '{MISTRAL}'"),
    "two variants": (
        {"model.fp16.safetensors": "a1", "model.bf16.safetensors": "b2"},
        "several checkpoints.*bf16.*fp16",
    ),
    "two spellings": (variant("current", "m") | variant("older", "m"), "several checkpoints"),
    "an adapter and a stranger": ({ADAPTER: "l1", "llama.safetensors": "a1"}, "several check"),
    "a pointer": (SHARDED | {TWO: LFS, INDEX: LOST[INDEX]}, f"{TWO}: it is a Git LFS pointer"),
    "a shard under way": (
        {ONE: "a1", f"{TWO}.incomplete": b""},
        f"'{TWO}' is missing, since its d",
    ),
    "a model under way": ({f"{SINGLE}.part": b"", ADAPTER: "l1"}, "download has not finished"),
    "a part under way": ({"a.safetensors": "a1", "b.safetensors.crdownload": b""}, "not finished"),
    "aria2": (SHARDED | {f"{TWO}.aria2": b""}, f"{TWO}: its download has not finished"),
    "six digits": ({"model-00001-of-000002.safetensors": "a1"}, "00002-of-000002.* is missing"),
    "the suffix twice": ({f"{SINGLE}-00002-of-00002.safetensors": "a1"}, "00001-of-.* is missing"),
    "underscores": ({"model_00001_of_00002.safetensors": "a1"}, "00002_of_.* is missing"),
}


@pytest.mark.parametrize("case", WHOLE)
def test_the_model_that_is_meant_loads_whole(tmp_path, case):
    files, expected = WHOLE[case]
    assert found(make(tmp_path, files)) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_missing_or_ambiguous_is_named(tmp_path, case):
    files, cause = REFUSED[case]
    with pytest.raises(ValueError, match=cause):
        load(make(tmp_path, files))


@pytest.mark.parametrize("stem", ["model", DIFFUSERS, "v1.5"])
@pytest.mark.parametrize("spelling", VARIANTS)
def test_a_variant_loads_whole_and_yields_to_the_plain_model(tmp_path, spelling, stem):
    files = variant(spelling, stem)
    _, second, index = files
    assert found(make(tmp_path, files)) == "a2 b2"
    plain = make(tmp_path, {f"{stem}.safetensors": "a1 b1"}) / f"{stem}.safetensors"
    assert (found(tmp_path), found(tmp_path / index)) == ("a1 b1", "a2 b2")
    plain.unlink()
    for gone in (second, index):
        (tmp_path / gone).unlink()
        with pytest.raises(Corrupt, match=f"'{second}' is missing"):
            load(tmp_path)


def test_a_path_to_a_file_gives_just_that_file_and_an_index_all_that_it_names(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(make(tmp_path, SHARDED | {SINGLE: "a2 b2"}))
    assert [found(name) for name in (TWO, SINGLE, INDEX)] == ["b1", "a2 b2", "a1 b1"]


def test_a_file_saved_over_shards_wins_and_the_leftovers_are_reported(tmp_path, caplog):
    save(tensors_of("a2 b2"), make(tmp_path, SHARDED) / SINGLE)
    assert found(tmp_path) == "a2 b2"
    assert f"not the shards '{ONE}', '{TWO}'" in caplog.text


@pytest.mark.parametrize("later", [SHARDED, LOST | {ONE: "a1"}], ids=["whole", "a shard lost"])
def test_an_old_file_is_never_taken_for_the_shards_saved_over_it(tmp_path, later):
    with pytest.raises(ValueError, match="several checkpoints that differ"):
        load(make(tmp_path, {SINGLE: "a0 b0"} | later, in_order=True))


def test_links_into_a_cache_are_followed_but_their_times_mean_nothing(tmp_path):
    blobs = make(tmp_path / "blobs", SHARDED | {SINGLE: "a2 b2"}, in_order=True)
    (snapshot := tmp_path / "snapshots" / "c0ffee").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    with pytest.raises(ValueError, match="differ"):
        load(snapshot)
    with pytest.raises(FileNotFoundError, match=r"within it have some: .*'snapshots/c0ffee'"):
        load(tmp_path)
    (snapshot / SINGLE).unlink()
    assert found(snapshot) == "a1 b1"
    (blobs / TWO).unlink()
    with pytest.raises(Corrupt, match=f"'{TWO}' is missing, since its link .* is broken"):
        load(snapshot)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "fp16"])
def test_what_transformers_leaves_when_it_saves_twice(tmp_path, name):
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=64, n_positions=8)
    for size in ("2KB", "1KB", "1GB"):
        model = transformers.GPT2Model(config)
        model.save_pretrained(tmp_path, max_shard_size=size, variant=name)
        weights = load(tmp_path, framework="torch")
        assert weights.keys() == model.state_dict().keys()
        assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())
    transformers.GPT2Model(config).save_pretrained(tmp_path, max_shard_size="2KB", variant=name)
    with pytest.raises(ValueError, match="several checkpoints that differ"):
        load(tmp_path)
