"""The data path that needs no Python, and how Python takes over from it."""

import contextlib
import ctypes
import itertools
import linecache
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import Aborted, KVEndpoint, KVLayout, PagedCache
from tests.native import HANDOFF_SOURCES, needs_compiler, run_sanitized
from tests.support import eventually

LAYOUT = KVLayout(layers=3, kv_heads=2, head_dim=256, block_size=4, dtype="uint16")
BLOCKS, TOKENS = 8, 14
SOURCE, DESTINATION = [5, 2, 7, 0], [1, 6, 3, 4]
_sleep_with_the_gil = ctypes.PyDLL(None).usleep


def pool(tp_size=1, tp_rank=0, filled=True):
    layout = KVLayout(**{**vars(LAYOUT), "tp_size": tp_size, "tp_rank": tp_rank})
    cache, heads = PagedCache.allocate(layout, BLOCKS, framework="numpy"), 2 // tp_size
    for number, tensor in enumerate((*cache.keys, *cache.values) if filled else ()):
        tensor[...] = whole(number)[:, :, tp_rank * heads :][:, :, :heads]
    return cache


def whole(number):
    return np.random.default_rng(number).integers(1, 1 << 16, (BLOCKS, 4, 2, 256), np.uint16)


def assert_has(cache, start=0, end=TOKENS):
    """Just these tokens, and nothing else."""
    for number, tensor in enumerate((*cache.keys, *cache.values)):
        expected, source = np.zeros_like(tensor), whole(number)
        for block, slot in (divmod(token, 4) for token in range(start, end)):
            expected[DESTINATION[block], slot] = source[SOURCE[block], slot]
        assert (tensor == expected).all()


def is_in_place(incoming):
    """Whether the dispatcher has all of it, though Python may not know yet."""
    return incoming._job._dispatcher.native.has(incoming._job.expectation, None)


@contextlib.contextmanager
def held_up(reactor):
    """Its thread does nothing meanwhile, as if it could not get the GIL."""
    is_held_up, resume = threading.Event(), threading.Event()
    reactor.post(lambda: reactor.lock.defer(lambda: (is_held_up.set(), resume.wait(60))))
    try:
        assert is_held_up.wait(20)
        yield
    finally:
        resume.set()


class Prefill:
    """Once it has written, none of its Python runs until `seconds` have passed."""

    def __init__(self, transport):
        self.endpoint = KVEndpoint(pool(), transport=transport)

    def connect(self, address):
        self.link = self.endpoint.connect([address])
        self.link.write_cache("first", SOURCE, 1).result(20)  # So both sides are set up.

    def write_and_keep_the_gil(self, seconds):
        self.sent = [self.link.write_cache("r", SOURCE, TOKENS, layer=n) for n in range(3)]
        _sleep_with_the_gil(int(seconds * 1e6))


@pytest.mark.parametrize("transport", ["shm", "process", "tcp"])
def test_a_hand_off_ends_while_neither_side_can_run_python(spawn, closing, transport):
    cache = pool(filled=False)
    decode, prefill = closing(KVEndpoint(cache, transport=transport)), spawn(Prefill, transport)
    first = decode.expect("first", DESTINATION, 1)
    prefill.call("connect", decode.address)
    first.wait(timeout=20)
    incoming = decode.expect("r", DESTINATION, TOKENS)
    with decode._endpoint._reactor.lock:  # All of this side's Python needs it.
        prefill.start("write_and_keep_the_gil", 60)
        eventually(lambda: is_in_place(incoming), 20)
        assert_has(cache)
    assert incoming.done()
    assert incoming.wait(timeout=0).nbytes == TOKENS * 3 * 2 * 2 * 256 * 2


@pytest.fixture(scope="module")
def ranks():
    """A decode rank, and links to it from a whole prefill worker and from each half of another."""
    with contextlib.ExitStack() as stack:
        decode = stack.enter_context(KVEndpoint(pool(filled=False)))
        senders = (stack.enter_context(KVEndpoint(pool(*tp))) for tp in ((1, 0), (2, 0), (2, 1)))
        yield decode, [sender.connect([decode.address]) for sender in senders]


_names = map(str, itertools.count())
_ranges = st.tuples(st.integers(0, TOKENS), st.integers(0, TOKENS)).map(sorted)
_writes = st.tuples(st.integers(0, 2), st.none() | st.integers(0, 2), _ranges)


@settings(max_examples=120)
@given(wanted=_ranges, writes=st.lists(_writes, max_size=8), early=st.integers(0, 8))
def test_it_completes_just_when_writes_of_any_senders_cover_it(ranks, wanted, writes, early):
    decode, links = ranks
    name, (start, end) = next(_names), wanted
    for tensor in (*decode.cache.keys, *decode.cache.values):
        tensor[...] = 0
    lacking = np.zeros((3, TOKENS, 2), bool)
    lacking[:, start:end] = True
    nbytes = lacking.sum() * 2 * 256 * 2

    def write(sender, layer, tokens):
        heads = slice(sender - 1, sender) if sender else slice(None)
        lacking[slice(None) if layer is None else layer, slice(*tokens), heads] = False
        return links[sender].write_cache(name, SOURCE, tokens[1], start=tokens[0], layer=layer)

    sent = [write(*each) for each in writes[:early]]
    with decode.expect(name, DESTINATION, end, start=start) as incoming:
        for each in writes[early:]:
            if lacking.any():
                sent.append(write(*each))
        if lacking.any():
            for future in sent:
                future.result(20)
            assert not incoming.done()
            for layer in np.flatnonzero(~lacking.any((1, 2))):
                incoming.wait_layer(layer, timeout=20)
            write(0, None, (0, TOKENS))
        assert incoming.wait(timeout=20).nbytes == nbytes
    assert_has(decode.cache, start, end)


def test_a_write_after_an_abort_never_reaches_the_aborted_receive(closing):
    cache = pool(filled=False)
    decode, prefill = closing(KVEndpoint(cache)), closing(KVEndpoint(pool()))
    link = prefill.connect([decode.address])
    eventually(lambda: decode._endpoint._receiver.dispatcher.senders)
    aborted, later = (decode.expect(name, DESTINATION, n) for name, n in (("r", TOKENS), ("s", 1)))
    with decode._endpoint._reactor.lock:
        link.abort("r")
        link.write_cache("r", SOURCE, TOKENS)
        link.write_cache("s", SOURCE, 1)
        eventually(lambda: is_in_place(later), 20)
    with pytest.raises(Aborted, match="aborted request 'r'"):
        aborted.wait(timeout=20)
    assert_has(cache, 0, 1)
    decode.expect("r", DESTINATION, TOKENS).wait(timeout=20)
    assert_has(cache)


def test_python_repeats_the_selection_that_it_never_saw(closing):
    """An announcement leaves out a selection that equals the one before it."""
    cache = pool(filled=False)
    decode, prefill = closing(KVEndpoint(cache)), closing(KVEndpoint(pool()))
    link = prefill.connect([decode.address])
    link.write_cache("earlier", SOURCE[::-1], TOKENS, layer=0)
    eventually(lambda: decode._endpoint._receiver._pending._waiting)
    incoming = decode.expect("r", DESTINATION, TOKENS)
    for layer in (0, 0, 1, 2):  # Python takes over at the second.
        link.write_cache("r", SOURCE, TOKENS, layer=layer).result(20)
    incoming.wait(timeout=20)
    assert_has(cache)


@needs_compiler
@pytest.mark.slow
def test_the_dispatcher_and_the_stripes_have_no_data_race(tmp_path):
    sources = ["tests/handoff/dispatcher_stress.cpp", *HANDOFF_SOURCES]
    assert min(run_sanitized(tmp_path, "thread", sources)) > 0


def test_a_caller_that_polls_needs_no_other_python_thread(closing):
    decode, prefill = closing(KVEndpoint(pool(filled=False))), closing(KVEndpoint(pool()))
    link = prefill.connect([decode.address])
    eventually(lambda: decode._endpoint._receiver.dispatcher.senders)
    with held_up(decode._endpoint._reactor):
        incoming = decode.expect("r", DESTINATION, TOKENS)
        sent = link.write_cache("r", SOURCE, TOKENS)
        eventually(incoming.done, 20)
        assert sent.result(20).nbytes == incoming.wait(timeout=0).nbytes


@pytest.mark.parametrize("call", ["done", "wait"])
def test_an_interrupt_at_any_line_harms_no_other_request_and_leaves_an_outcome(closing, call):
    decode, prefill = closing(KVEndpoint(pool(filled=False))), closing(KVEndpoint(pool()))
    link, reactor = prefill.connect([decode.address]), decode._endpoint._reactor
    eventually(lambda: decode._endpoint._receiver.dispatcher.senders)
    for line in itertools.count():
        mine, other = (decode.expect(f"{name} {line}", [0], 1) for name in ("mine", "other"))
        with held_up(reactor):
            link.write_cache(f"later {line}", SOURCE, TOKENS, layer=0)
            for name in "other", "mine":
                link.write_cache(f"{name} {line}", [0], 1)
            eventually(lambda: is_in_place(mine), 20)  # noqa: B023
            was_interrupted = interrupt_at(line, getattr(mine, call))
        other.wait(timeout=20)
        with contextlib.suppress(Aborted):
            assert mine.wait(timeout=20).nbytes == 3 * 2 * 2 * 256 * 2
        for layer in 1, 2:
            link.write_cache(f"later {line}", SOURCE, TOKENS, layer=layer)
        decode.expect(f"later {line}", DESTINATION, TOKENS).wait(timeout=20)
        if not was_interrupted:
            break
    assert line > 20


def interrupt_at(line, call):
    """Whether the call got that far in the hand-off's code, where a signal handler then raised."""
    lines = itertools.count()

    def trace(frame, event, _):
        is_ours = "tensorferry/handoff" in frame.f_code.co_filename
        # Python runs no handler between the end of a `with` block and its exit.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()[:5] == "with "
        if is_ours and event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
