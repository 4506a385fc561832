"""The transfer engine and its plug-in, as far as they run without SGLang."""

import importlib.metadata
import threading

import numpy as np
import pytest

from tensorferry.integrations.sglang import plugin
from tensorferry.integrations.sglang.engine import FAILED, TransferEngine
from tensorferry.integrations.sglang.settings import VARIABLE, handoff_options
from tensorferry.transfer.tables.settings import Settings


class Rank:
    def __init__(self, closing, value):
        self.pool, self.pulls = np.full(64, value, np.uint8), []
        self.engine = TransferEngine(Settings(on_received=lambda _, n: self.pulls.append(n)))
        closing(self.engine.endpoint)
        self.engine.register(self.pool.ctypes.data, self.pool.nbytes)
        self.engine.endpoint.expected.expect("r")

    def send(self, other, start, nbytes=8):
        addresses = self.pool.ctypes.data + start, other.pool.ctypes.data + start
        return self.engine.transfer_sync(other.engine.get_session_id(), *addresses, nbytes)


@pytest.fixture
def ranks(closing):
    prefill, decode = Rank(closing, 1), Rank(closing, 0)
    prefill.engine.chunk.requests = {decode.engine.session_id: "r"}
    return prefill, decode


def test_transfers_that_are_made_together_are_one_pull_or_none(ranks):
    prefill, decode = ranks
    together = prefill.engine.together
    assert together(lambda: prefill.send(decode, 0) or FAILED) == FAILED
    assert together(lambda: prefill.send(decode, 0) or prefill.send(decode, 60)) == FAILED
    assert not decode.pool.any()
    assert (
        together(lambda: prefill.send(decode, 0) or together(lambda: prefill.send(decode, 16))) == 0
    )
    assert prefill.send(decode, 32, 4) == 0
    assert decode.pulls == [16, 4]
    assert np.flatnonzero(decode.pool).tolist() == [*range(8), *range(16, 24), *range(32, 36)]


def test_a_failure_is_a_status_and_only_a_refusal_spares_the_session(ranks, caplog):
    prefill, decode = ranks
    engine, session = prefill.engine, decode.engine.session_id
    for addresses in [1 << 63], ["0x1"], [-1], [1, 2]:
        assert engine.batch_transfer_sync(session, addresses, [1], [1]) == FAILED
    assert caplog.text.count("Cannot take these copies") == 4
    with pytest.raises(RuntimeError, match="0 bytes"):
        engine.register(4096, 0)

    statuses = []  # Another thread has taken no chunk.
    (other := threading.Thread(target=lambda: statuses.append(prefill.send(decode, 0)))).start()
    other.join(30)
    assert statuses == [FAILED]
    decode.engine.endpoint.expected.end("r")
    assert (prefill.send(decode, 0), engine.chunk.was_refused) == (FAILED, True)
    assert engine.send_probe(session) == 0
    decode.engine.endpoint.close()
    assert (prefill.send(decode, 0), engine.chunk.was_refused) == (FAILED, False)
    assert engine.send_probe(session) == engine.send_probe("no address") == FAILED
    assert not decode.pool.any()


@pytest.mark.parametrize(("value", "transport"), [("1", None), (" On", None), ("tcp", "tcp")])
def test_the_variable_may_name_a_transport(monkeypatch, value, transport):
    monkeypatch.setenv(VARIABLE, value)
    assert handoff_options() == (transport, 10)


def test_the_plug_in_acts_only_when_asked_and_stops_a_server_that_it_does_not_fit(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.0.10")
    for value in "", "0":
        monkeypatch.setenv(VARIABLE, value)
        plugin.register()
    for value, problem in {
        "1": "fits SGLang 1.0.1, but this is 1.0.10",
        "udp": "not 'udp'",
    }.items():
        monkeypatch.setenv(VARIABLE, value)
        with pytest.raises(SystemExit, match=problem):
            plugin.register()
