"""Prefill and decode on SGLang's real servers, with no Mooncake installed."""

import contextlib
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorferry import Store, WeightSync, load
from tests.engines.checkpoints import negated
from tests.engines.servers import prompt
from tests.engines.sglang_servers import PAGE, Pair, Router, SGLang, Side
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

CHUNK = 64
PROMPTS = [prompt(seed, words) for seed, words in enumerate([3, 60, 200, 130, 90, 30])]
LONG = 40  # Tokens to generate, for a request that must outlast a fault.
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # SmolLM2's layers, K and V, heads, and float32 head.


@pytest.fixture(scope="module")
def expected(smollm):
    """A single server's answers, by prompt. That of the last is LONG."""
    with SGLang(smollm) as server:
        server.ready()
        answers = {text: server.answer(text) for text in PROMPTS[:-1]}
        return answers | {PROMPTS[-1]: server.answer(PROMPTS[-1], tokens=LONG)}


class Deployment(Pair):
    def __init__(self, model, faults, stack):
        self.model, self.faults, self.stack = model, faults, stack
        super().__init__(self.launch("prefill"), self.launch("decode"))
        self.prefill.ready()
        self.decode.ready()

    def launch(self, mode, **more):
        side = Side(
            *(mode, self.model, "--chunked-prefill-size", str(CHUNK)),
            launcher="sglang_faults",
            FAULTS=str(self.faults),
            SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT="2",
            SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL="2",
            **more,
        )
        return self.stack.enter_context(side)

    def received(self):
        return sum(self.decode.bytes("received").values())

    @contextlib.contextmanager
    def paused(self, point, text, **more):
        """A request whose first transfer waits, until the block ends."""
        (self.faults / f"pause-{point}").touch()
        answer = self.start(text, **more)
        eventually((self.faults / "paused").exists, 60)
        try:
            yield answer
        finally:
            (self.faults / "paused").unlink()


@pytest.fixture(scope="module")
def deployment(smollm, expected, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Deployment(smollm, tmp_path_factory.mktemp("faults"), stack)


@pytest.fixture
def pair(deployment):
    yield deployment
    for side in deployment.prefill, deployment.decode:  # pytest shows it if the test has failed.
        print(side.log()[-6000:])


def check(server, expected, prompts=PROMPTS[:-1]):
    with ThreadPoolExecutor(len(prompts)) as threads:
        for text, answer in zip(prompts, threads.map(server.answer, prompts), strict=True):
            assert answer.matches(expected[text]), (answer, expected[text])


def has_failed(answer):
    return answer.exception(60) is not None


def test_behind_the_router_decode_answers_as_a_single_server_does(pair, expected, closing):
    assert not importlib.util.find_spec("mooncake")
    router, before = closing(Router(pair.prefill, pair.decode)).ready(), pair.received()
    tokens = router.reply(PROMPTS[2])["meta_info"]["prompt_tokens"]
    assert tokens > 3 * CHUNK
    metadata = pair.received() - before - (tokens + -tokens % PAGE) * TOKEN_BYTES
    assert 0 < metadata < TOKEN_BYTES
    check(router, expected)
    assert pair.prefill.bytes("sent") == pair.decode.bytes("received")
    assert list(pair.decode.bytes("received")) == ["process"]
    assert "by process. Not shm: " in pair.prefill.log()


def test_a_corrupted_transfer_fails_that_check(pair, expected):
    (pair.faults / "corrupt").touch()
    try:
        with pytest.raises(AssertionError):
            check(pair, expected, PROMPTS[1:2])
    finally:
        (pair.faults / "corrupt").unlink()
    check(pair, expected, PROMPTS[1:2])


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_a_request_that_is_aborted_mid_transfer_fails_alone(pair, expected, side):
    with pair.paused("read", PROMPTS[2], rid=side) as aborted:
        others = [pair.start(text) for text in PROMPTS[:2]]
        getattr(pair, side).call("/abort_request", {"rid": side})
        if side == "decode":
            assert has_failed(aborted)
    assert has_failed(aborted)
    assert all(
        o.result(60).matches(expected[text]) for o, text in zip(others, PROMPTS, strict=False)
    )
    check(pair, expected, PROMPTS[3:5])


def test_a_late_transfer_leaves_pages_alone_that_decode_has_reused(pair, expected):
    for side in pair.prefill, pair.decode:
        side.flush()  # So that both requests get decode's first pages.
    # SGLang gives these two rooms to different threads.
    with pair.paused("send", PROMPTS[2], room=1, rid="late") as late:
        pair.decode.call("/abort_request", {"rid": "late"})
        assert has_failed(late)
        eventually(lambda: "room 1 timed out" in pair.decode.log(), 30)
        pair.decode.flush()
        before = pair.received()
        other = pair.start(PROMPTS[-1], room=2, tokens=LONG)
        eventually(lambda: (pair.received() - before) % TOKEN_BYTES, 30)  # With its metadata.
        before = pair.received()
    assert other.result(120).matches(expected[PROMPTS[-1]])
    assert pair.received() == before
    assert "no longer expects request 1/" in pair.prefill.log()


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_the_pair_works_again_after_a_side_was_stopped_mid_transfer(pair, expected, side):
    with pair.paused("read", PROMPTS[2]) as interrupted:
        getattr(pair, side).stop()
    try:
        if side == "decode":
            eventually(lambda: "did not answer in time" in pair.prefill.log(), 30)
        else:
            assert has_failed(interrupted)
    finally:
        getattr(pair, side).resume()
    assert has_failed(interrupted)
    assert pair.answer_once_recovered(PROMPTS[1], 20).matches(expected[PROMPTS[1]])
    check(pair, expected, PROMPTS[3:5])


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_the_pair_works_again_after_a_side_was_killed_mid_transfer(pair, expected, side):
    killed = getattr(pair, side)
    with pair.paused("read", PROMPTS[2]) as interrupted:
        killed.kill()
    assert has_failed(interrupted)
    setattr(pair, side, pair.launch(side, bootstrap_port=killed.bootstrap_port).ready())
    assert pair.answer_once_recovered(PROMPTS[1]).matches(expected[PROMPTS[1]])
    check(pair, expected, PROMPTS[3:5])


def test_kv_passes_only_between_servers_with_the_same_weights(pair, expected, smollm, tmp_path):
    other = negated(smollm, tmp_path)
    pair.prefill.update(other, weight_version="1")
    with pytest.raises(RuntimeError, match=r"version .{1,2}1.*but decode has .*default"):
        pair.answer(PROMPTS[1])
    pair.decode.update(other, weight_version="1", flush_cache=False)
    check(pair, expected, PROMPTS[1:2])

    for side in pair.prefill, pair.decode:
        side.update(smollm, weight_version="2", flush_cache=False)
    with pytest.raises(RuntimeError, match="flush its cache"):
        pair.answer(PROMPTS[1])
    pair.prefill.flush()
    check(pair, expected, PROMPTS[1:2])


def test_kv_passes_only_between_servers_that_have_loaded_the_same_version(
    pair, expected, smollm, tmp_path, closing
):
    sync = WeightSync(store := closing(Store(capacity="1GiB")), "policy")
    for version, folder in enumerate([negated(smollm, tmp_path), smollm], 7):
        sync.publish(version, dict(load(folder)))
        pair.decode.load(sync, store, version)
        with pytest.raises(RuntimeError, match=f"but decode has .*policy/{version}/"):
            pair.answer(PROMPTS[1])
        pair.prefill.load(sync, store, version)
        for _ in range(2):
            check(pair, expected, PROMPTS[1:2])
            pair.prefill.flush()
