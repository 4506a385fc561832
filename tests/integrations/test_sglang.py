"""What decides the keys of SGLang's pages. tests/engines runs the same in a real server."""

import re
from types import SimpleNamespace

import pytest

from tensorferry import LayoutMismatch
from tensorferry.integrations.sglang.server import model_facts
from tensorferry.integrations.sglang.weights import WeightVersion


def version_after(events):
    """Events are WeightVersion's methods, `update` for a whole one, or new weight versions.

    `ours` is our loader with the label "policy/1", and `refused` is one that has written nothing.
    """
    names = ["default"]
    weights = WeightVersion(lambda: names[-1])
    weights.ours = lambda: (weights.begin_load(), weights.loaded("policy/1"))
    weights.refused = lambda: (weights.begin_load(), weights.loaded_nothing())
    for event in re.sub(r"\bupdate", "begin_update end_update", events).split():
        getattr(weights, event, lambda event=event: names.append(event))()
    return weights.current()


@pytest.mark.parametrize(
    ("events", "version"),
    [
        ("use flushed use", "default"),
        ("update v1 flushed", "v1"),
        ("flushed update v1", "v1"),
        ("flushed begin_update v1 end_update", "v1"),
        ("update flushed use v1 flushed", "v1"),
        ("update v1", None),
        ("flushed use update v1", None),
        ("flushed begin_update v1 flushed", None),
        ("flushed begin_update v1 use end_update", None),
        ("v1", None),
        ("update v1 of_weights", None),
        ("update of_weights v1 flushed", "v1"),
        ("begin_update ours flushed end_update", "policy/1"),
        ("flushed begin_update ours v1 flushed end_update flushed use flushed flushed", "policy/1"),
        ("begin_update ours end_update", None),
        ("begin_update fail_update ours end_update flushed", "policy/1"),
        ("begin_update ours end_update begin_update refused end_update flushed", "policy/1"),
        ("use begin_update refused flushed end_update", "default"),
    ],
)
def test_a_version_is_shared_only_while_all_pages_are_its_own(events, version):
    assert version_after(events) == version


@pytest.mark.parametrize(
    "events",
    [
        "update flushed",
        "update v1 flushed use update flushed",
        "update v1 flushed update flushed",
        "update v1 flushed use update default flushed",
        "begin_update fail_update v1 end_update flushed",
        "begin_update ours begin_load end_update flushed",
        "begin_update begin_load refused end_update flushed",
        "begin_update ours fail_update end_update flushed",
        "begin_update ours end_update flushed use update flushed",
    ],
)
def test_weights_without_a_new_name_are_shared_with_no_other_server(events):
    assert len({version_after(events), version_after(events), "default", "v1", None}) == 5


def text_config(**rope):
    return SimpleNamespace(rope_parameters=rope, max_position_embeddings=8192)


def test_only_overrides_that_may_change_pages_change_their_keys():
    for config in (text_config(rope_type="default"), text_config(rope_type="dynamic", factor=2)):
        assert model_facts(config, 16384, {}) == []
    assert model_facts(text_config(), 16384, {"max_position_embeddings": 16384}) == []
    overrides = [{}, *({"rope_parameters": {"rope_type": "yarn", "factor": n}} for n in (2, 4))]
    assert len({tuple(model_facts(text_config(), 8192, each)) for each in overrides}) == 3


def test_longrope_is_served_only_within_its_original_context():
    config = text_config(rope_type="longrope", original_max_position_embeddings=4096)
    assert model_facts(config, 4096, {})  # Pages under the plain keys may have either rotation.
    with pytest.raises(LayoutMismatch, match="--context-length 4096"):
        model_facts(config, 4097, {})
