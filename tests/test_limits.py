"""At a limit, a call works or raises Exhausted with the limit's name. Afterwards it works again."""

import asyncio
import errno
import gc
import os
import pathlib
import pickle
import re
import resource
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry
from tensorferry import Exhausted, MmapStorage, PagedCache, Queue, Store, StoreFull, Unavailable
from tensorferry.limits import exhausted, in_executor, submit
from tests.handoff.sides import LAYOUT, Side, Spec, hand_over, join
from tests.limits import (
    LIMITS,
    MAPPINGS,
    NAMES,
    lowered,
    out_of,
    without_address_space,
    without_descriptors,
)
from tests.store.clients import MIB, is_patterned, patterned
from tests.support import eventually, usage

ROOM = {"descriptors": range(9), "mappings": (0, 2), "address space": (0,)}


class User:
    """Each method is one use of the library, which checks its own result."""

    def __init__(self, address, folder, decode):
        self.address, self.decode = address, decode
        self.path = os.path.join(folder, "model.safetensors")
        self.value = patterned(7, 33 * MIB)  # malloc always maps so much afresh.
        tensorferry.save({"w": self.value}, self.path)
        token_file = pathlib.Path(folder, "token")
        token_file.write_text(os.environ["TENSORFERRY_TOKEN"])
        os.environ["TENSORFERRY_TOKEN_FILE"] = str(token_file)
        del os.environ["TENSORFERRY_TOKEN"]  # Reading it takes a descriptor too.
        self.store = Store(address)
        self.store.set("k", self.value)
        self.loop = asyncio.new_event_loop()
        self.side = Side(Spec(shared=False))

    def at_limit(self, use, limit, left):
        """The error that the use raised at the limit, if any. It must then work without."""
        failure = None
        with out_of(limit, left):
            try:
                getattr(self, use)()
            except Exhausted as error:
                failure = str(error)
        getattr(self, use)()
        return failure

    def descriptors(self):
        gc.collect()
        return usage()[0]

    def check(self, value):
        assert (value[0], value[-1]) == (self.value[0], self.value[-1])

    def attach(self, transport="shm"):
        with Store(self.address, transport=transport) as store:
            self.check(store.get("k"))

    def stream(self):
        self.attach("tcp")

    def attach_by_name(self):
        with Store(self.address.replace("127.0.0.1", "localhost")) as store:
            assert store.stats()["transport"] == "shm"

    def embed(self):
        Store(capacity="1MiB").close()

    def aio(self):
        with Store(self.address) as store:
            self.loop.run_until_complete(store.aio.set("small", 1))

    def queue(self):
        with Store(self.address) as store, Queue(store, "q", tasks=["t"]) as queue:
            queue.put({"x": np.arange(2)})
            queue.take("t", ["x"], size=2, timeout=10).ack()

    def create(self):
        with self.store.mcreate(["draft"], [(4, "int8")]) as [draft]:
            draft[:] = 1

    def copy(self):
        self.check(self.store.get("k", copy=True))

    def load(self):
        self.check(tensorferry.load(self.path)["w"])

    def load_folder(self):
        self.check(tensorferry.load(os.path.dirname(self.path))["w"])

    def read(self):
        self.check(tensorferry.load(self.path, mmap=False)["w"])

    def map(self):
        assert MmapStorage(self.path).get_slice("uint8", 0, 8).any()

    def save(self):
        tensorferry.save({"w": self.value}, self.path)

    def allocate(self):
        PagedCache.allocate(LAYOUT, 4096)

    def connect(self):
        with tensorferry.KVEndpoint(self.side.endpoint.cache) as endpoint:
            endpoint.connect(self.decode)

    def commit_at_limit(self, limit):
        in_place = self.store.mcreate(["late"], [(4, "int8")])
        [draft] = in_place.__enter__()
        draft[:] = 1
        with out_of(limit):
            in_place.__exit__(None, None, None)
        draft[:] = 2
        return self.store.get("late").tolist()


USES = {
    "descriptors": "attach stream attach_by_name aio queue load load_folder map save allocate",
    "mappings": "attach create load map allocate",
    "address space": "attach copy create load read map allocate",
}


@pytest.fixture(scope="module")
def node():
    with Store(capacity="80MiB") as store, Side(Spec(shared=False)) as decode:
        yield store.address, decode.addresses()


@pytest.fixture
def user(spawn, node, tmp_path):
    return spawn(User, node[0], str(tmp_path), node[1])


def check_each(user, limit, uses, rooms):
    for use in uses:
        failures = [user.call("at_limit", use, limit, left) for left in rooms]
        assert failures[0], f"{use} needed no {limit}"
        for failure in filter(None, failures):
            assert re.search(f"Process {user.process.pid} .*{NAMES[limit]}", failure), use


@pytest.mark.parametrize("limit", LIMITS)
def test_every_use_names_the_limit_and_then_works_again(user, limit):
    user.call("aio")
    before = user.call("descriptors")
    check_each(
        user,
        limit,
        [*USES[limit].split(), "connect"],
        ROOM[limit][:: 1 + (limit == "mappings") * 2],
    )
    eventually(lambda: user.call("descriptors") <= before)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["descriptors", MAPPINGS])
def test_every_step_of_a_set_up_names_the_limit(user, limit):
    check_each(user, limit, ["attach", "aio", "connect"], range(24))
    if limit == "descriptors":
        check_each(user, limit, ["embed", "read"], range(6))
    else:
        check_each(user, limit, ["read"], range(24))


@pytest.mark.parametrize("limit", [MAPPINGS])
def test_a_draft_is_sealed_even_at_the_limit(user, limit):
    assert user.call("commit_at_limit", limit) == [1] * 4


def test_the_error_is_each_kind_that_a_limit_has_been_caught_as():
    error = pickle.loads(pickle.dumps(exhausted(OSError(errno.ENFILE, "Too many open files"))))
    assert all(isinstance(error, kind) for kind in (OSError, MemoryError, StoreFull, Unavailable))
    assert error.errno == errno.ENFILE
    assert re.fullmatch(r"Process \d+ .*fs\.file-max.*sysctl\.", str(error))
    assert exhausted(OSError(errno.ENOMEM, "No limit is near")) is None


class Threadless:
    def leave_work(self):
        """Returns the error, and whether the work ran once threads could start."""
        ran = []

        async def main():
            threading.stack_size(1 << 30)
            with without_address_space(0, 256), pytest.raises(Exhausted) as failure:
                await in_executor(ran.append, "refused")
            threading.stack_size(0)
            await in_executor(ran.append, "later")
            return str(failure.value)

        return asyncio.run(main()), ran

    def write_late(self):
        """Whether a value is whole, whose space a write that found no thread had reserved."""

        async def main(store):
            await store.aio.keys()
            # A new pool, since the old one may have an idle thread.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
            busy = threading.Event()
            occupied = in_executor(busy.wait, 10)
            threading.stack_size(1 << 30)
            with without_address_space(0, 256), pytest.raises(Exhausted):
                await store.aio.set("a", patterned(1))
            threading.stack_size(0)
            await store.aio.keys()
            store.set("b", patterned(2))
            busy.set()
            await occupied

        with Store(capacity="1.5MiB") as store:
            asyncio.run(main(store))
            return is_patterned(store.get("b"), 2)

    def start_each(self):
        """The errors of all that needs a thread or a process."""
        with Store() as store, Side(Spec()) as side:
            loop = asyncio.new_event_loop()
            starts = [
                lambda: Store(),
                lambda: tensorferry.KVEndpoint(side.endpoint.cache),
                lambda: side.endpoint.connect(side.addresses()),
                lambda: loop.run_until_complete(store.aio.keys()),
            ]
            failures, user = [], os.getuid()
            os.setresuid(user or 65534, user or 65534, user)  # The limit does not bind root.
            with lowered(resource.RLIMIT_NPROC, 1):
                for start in starts:
                    with pytest.raises(Exhausted) as failure:
                        start()
                    failures.append(str(failure.value))
            os.setresuid(user, user, user)
            assert loop.run_until_complete(store.aio.keys()) == []
        return failures


def test_a_write_that_found_no_thread_never_lands_in_another_value(spawn):
    assert spawn(Threadless).call("write_late")


def test_the_limit_on_threads_and_processes_is_named(spawn):
    failures = spawn(Threadless).call("start_each")
    assert [bool(re.search("RLIMIT_NPROC.*ulimit -u", each)) for each in failures] == [True] * 4


def test_work_for_a_thread_that_could_not_start_never_runs(spawn):
    failure, ran = spawn(Threadless).call("leave_work")
    assert re.search("cannot start a thread.*RLIMIT_NPROC.*RLIMIT_AS.*ulimit", failure)
    assert ran == ["later"]


def cpu_seconds(pid):
    fields = pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def keep_calling(connect):
    """A listener has descriptors in reserve, so it may take a few callers more."""
    for _ in range(32):
        connect()


def can_connect(address):
    try:
        Store(address).close()
    except Exhausted:
        return False
    return True


def test_a_full_node_refuses_newcomers_by_name_and_serves_the_rest(closing, tmp_path):
    first = closing(Store(capacity="48MiB", dir=tmp_path))
    pid, clients = first._sessions.node.process.pid, []
    with lowered(resource.RLIMIT_NOFILE, 64, pid):
        with pytest.raises(Exhausted, match=f"Process {pid} .* 64 .*{NAMES['descriptors']}"):
            keep_calling(lambda: clients.append(closing(Store(first.address))))
        assert len(clients) > 8
        for number in range(7):  # It grows, and then spills.
            clients[number].set(f"k{number}", patterned(number, 8 * MIB))
        first.flush()
        assert is_patterned(first.get("k0"), 0)
        for client in clients:
            client.close()
        eventually(lambda: can_connect(first.address))


@pytest.mark.parametrize(
    ("limit", "lack"),
    [
        ("descriptors", without_descriptors),
        ("address space", lambda pid: without_address_space(pid, 4)),  # For a thread.
        ("address space", lambda pid: without_address_space(pid, 200)),  # For a pin table.
    ],
)
def test_a_node_that_suddenly_has_no_room_says_so(closing, limit, lack):
    store = closing(Store(capacity="64MiB"))
    pid = store._sessions.node.process.pid
    with lack(pid):
        with pytest.raises(Exhausted, match=f"{store.address} .*Process {pid} .*{NAMES[limit]}"):
            keep_calling(lambda: closing(Store(store.address)))
        store.set("k", patterned(1))
    assert is_patterned(closing(Store(store.address)).get("k"), 1)


def test_a_node_that_cannot_even_accept_does_not_spin(closing):
    store = closing(Store(capacity="1MiB"))
    pid, (host, port) = store._sessions.node.process.pid, store.address.split(":")
    with without_descriptors(pid, soft=3):
        caller = closing(socket.create_connection((host, int(port)), timeout=10))
        before = cpu_seconds(pid)
        time.sleep(0.4)
        assert cpu_seconds(pid) - before < 0.1
        assert store.keys() == []
    assert caller.recv(1)


class Cramped(Side):
    def use_up(self, limit):
        self.block = out_of(limit)
        self.block.__enter__()

    def free(self):
        self.block.__exit__(None, None, None)


@pytest.mark.parametrize("limit", ["descriptors", MAPPINGS])
def test_an_endpoint_at_its_limit_refuses_by_name_and_serves_its_peers(spawn, closing, limit):
    old, decode = join(closing(Side(Spec())), spawn(Cramped, Spec()))
    hand_over(old, decode, "before")
    new, addresses = closing(Side(Spec())), decode.call("addresses")
    decode.call("use_up", limit)
    with pytest.raises(Exhausted, match=f"Process {decode.process.pid} .*{NAMES[limit]}"):
        keep_calling(lambda: closing(Side(Spec())).connect(addresses))
    hand_over(old, decode, "during")
    decode.call("free")
    assert hand_over(*join(new, decode), "after").transport == "shm"


def test_failed_work_keeps_its_arguments_no_longer_than_its_future():
    def fail(_):
        raise ValueError

    argument = np.zeros(1)
    alive = weakref.ref(argument)
    gc.disable()
    try:
        with ThreadPoolExecutor(1) as thread:
            assert isinstance(submit(thread.submit, fail, argument).exception(10), ValueError)
        del argument
        assert alive() is None
    finally:
        gc.enable()
