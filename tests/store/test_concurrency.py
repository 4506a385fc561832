import concurrent.futures
import shutil
import subprocess

import pytest

from tensorferry import Store
from tests.store.clients import Client, is_patterned, patterned
from tests.support import ROOT, resume, stop


def test_racing_writers_and_readers_see_only_whole_snapshots(embedded, spawn, transport):
    store, keys = embedded(capacity="4MiB", transport=transport), ["a", "b", "c"]
    writers, readers = ([spawn(Client, store) for _ in range(2)] for _ in range(2))
    for n, writer in enumerate(writers):
        writer.start("overwrite", keys, n * 10**6, 3000)
    for reader in readers:
        reader.start("check_snapshots", keys, 1.5)
    assert all(reader.result() > 5 for reader in readers)
    for writer in writers:
        writer.result()


def test_each_pop_has_one_winner(store, spawn):
    keys = list(map(str, range(2000)))
    store.mset(keys, keys)
    clients = [spawn(Client, store) for _ in range(3)]
    for client in clients:
        client.start("pop_all", keys)
    assert sorted(key for client in clients for key in client.result()) == sorted(keys)


def test_sixty_four_clients_make_progress(store, transport):
    def work(number):
        with Store(store.address, transport=transport) as client:
            client.set(f"ready-{number}", True)
            client.mget([f"ready-{n}" for n in range(64)], timeout=60)
            for round_ in range(20):
                client.set(f"{number}-{round_}", patterned(number, 40_000))
                taken = client.pop(f"{(number + 1) % 64}-{round_}", timeout=60)
                assert is_patterned(taken, (number + 1) % 64)

    with concurrent.futures.ThreadPoolExecutor(64) as threads:
        list(threads.map(work, range(64), timeout=100))
    assert store.stats()["keys"] == 64


def test_a_local_read_needs_nothing_of_the_node(serve, closing):
    node = serve()
    store = closing(Store(node.address))
    store.set("k", patterned(1))
    node.process = node
    stop(node)
    assert is_patterned(store.get("k"), 1)
    assert store.mget(["absent"], default=None) == [None]
    resume(node)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for the address sanitizer")
@pytest.mark.parametrize("flags", [["-O2"], ["-O1", "-fsanitize=address,undefined"]], ids=" ".join)
def test_the_index_with_readers_that_are_killed_at_random(tmp_path, flags):
    native = ROOT / "native/store"
    sources = (
        ROOT / "tests/store/index_stress.cpp",
        native / "lookup.cpp",
        native / "index_writer.cpp",
    )
    build = ["g++", "-std=c++17", "-g", "-fno-sanitize-recover=all", f"-I{native}", "-pthread"]
    subprocess.run([*build, *flags, *sources, "-o", tmp_path / "stress"], check=True, timeout=100)
    done = subprocess.run([tmp_path / "stress", "3"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    reads, kills, compactions = map(int, done.stdout.split())
    assert min(reads, kills, compactions) > 0
