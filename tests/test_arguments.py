"""Sizes, counts, times, paths and addresses, in the forms that people type."""

import datetime
import os
import pathlib
import socket

import numpy as np
import pytest

from tensorferry import Queue, Store, arguments
from tensorferry.net import address

NAN, INFINITY = float("nan"), float("inf")
HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("nbytes", "forms"),
    [
        (10**9, [1e9, "1e9", "1E+9", "1_000_000_000", "1GB", " 1 gb\n", "1\xa0G", "1e3 MB"]),
        (10**9, [np.int64(10**9), np.float64(1e9), np.float32(1e9), np.str_("1G"), "1e9 bytes"]),
        (1_500_000_000, ["1.5 GB", 1.5e9, "1500000000.0"]),
        (1 << 29, ["512Mi", "512MiB", ".5GiB", "0.5 gib", 0.5 * 2**30]),
        (858_993_459, [0.8 * 2**30, "858993459.2", "0.8Gi"]),
        (2**53 + 1, [2**53 + 1, "9007199254740993"]),
        (0, [0, 0.0, "0", "0B"]),
    ],
)
def test_a_size_has_many_forms(nbytes, forms):
    for form in forms:
        found = arguments.size("capacity", form)
        assert (found, type(found)) == (nbytes, int), form


@pytest.mark.parametrize(
    "value",
    [
        *(True, np.True_, NAN, INFINITY, -1, -1e9, -1.5e3 - 0.5, 0.8, 1.5, None, b"1G", [1]),
        *("", " ", "nan", "inf", "-1G", "0.8", "80%", "1,5 GB", "1 2", "GiB", "1iB", "1G 1M"),
        "1e999999999",
        pytest.param("9" * 10_000, id="long"),
    ],
    ids=repr,
)
def test_what_is_no_size_is_refused_by_name(value):
    with pytest.raises((TypeError, ValueError), match=r"^capacity must be"):
        arguments.size("capacity", value)


def test_a_count_is_any_whole_number():
    for form in (1000, 1e3, np.uint16(1000), np.float32(1e3), np.array(1000)):
        found = arguments.integer("size", form, 1)
        assert (found, type(found)) == (1000, int)
    for wrong in (True, np.True_, 1.5, NAN, INFINITY, -1, 0.0, "1", None, np.array([1, 2])):
        with pytest.raises((TypeError, ValueError), match=r"^size must be"):
            arguments.integer("size", wrong, 1)


def test_a_time_is_a_number_or_a_timedelta():
    for form in (90, 9e1, np.int8(90), np.float32(90), datetime.timedelta(minutes=1.5)):
        found = arguments.seconds("ttl", form)
        assert (found, type(found)) == (90, float)
    for form in (None, INFINITY, 10**400, datetime.timedelta.max):
        assert arguments.seconds("ttl", form) is None
    for wrong in (True, False, np.False_, NAN, -1, datetime.timedelta(-1), "1"):
        with pytest.raises((TypeError, ValueError), match=r"^ttl must be"):
            arguments.seconds("ttl", wrong)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_path_loses_its_whitespace_unless_a_file_has_it(home):
    for form in ("~/a b", " ~/a b\r\n", pathlib.Path("~/a b"), b"~/a b", f"{home}/a b "):
        assert arguments.path("dir", form) == f"{home}/a b"
    (home / "a b ").mkdir()
    assert arguments.path("dir", "~/a b ") == f"{home}/a b "
    for wrong in ("", " \n", "a\0b", "s3://bucket/store", 3, True, None):
        with pytest.raises((TypeError, ValueError), match=r"^dir "):
            arguments.path("dir", wrong)


@pytest.mark.parametrize(
    ("expected", "forms"),
    [
        ("10.0.0.5:7460", ["10.0.0.5:7460", " 10.0.0.5:7460\r\n", "[10.0.0.5]:7460"]),
        ("[::1]:7460", ["[::1]:7460", "::1:7460", "\t[::1]:7460 "]),
        ("[fe80::1%eth0]:1", ["[fe80::1%eth0]:1"]),
        ("kv_0.pods.example.:1", ["kv_0.pods.example.:1"]),
        ("bücher.example:1", ["bücher.example:1"]),
        ("0:1", ["0:1"]),
        ("{}/kv.sock", ["kv.sock", "./kv.sock", "kv.sock\n", " ~/kv.sock "]),
        ("{}/kv", ["~/kv", pathlib.Path("kv"), pathlib.Path("~/kv")]),
    ],
)
def test_an_address_has_many_forms(home, expected, forms):
    for form in forms:
        assert address.check(form) == expected.format(home), form


@pytest.mark.parametrize(
    "value",
    [
        *("", " ", "localhost", "7460", ":7460", "host:", "host:port", "h:65536", "h:-1", "h:0"),
        *("h:7000-7010", "h :1", "h: 1", "a:1,b:2", "a:1 b:2", "me@h:1", "*:1", "a..b:1", "[]:1"),
        *("::1", "[::1]", "fe80::1", "10.0.0.256:1", "tcp://h:1", "h:7460/", "10.0.0.5/24"),
        *("$HOST:1", "\0kv", 7460, None, ("h", 1)),
    ],
    ids=repr,
)
def test_what_is_no_address_is_refused_by_name(value):
    with pytest.raises((TypeError, ValueError), match=r"^peer must"):
        address.check(value, "peer")


@pytest.mark.parametrize(
    ("expected", "forms"),
    [
        ("127.0.0.1:{}", [None, "", " \n", "0.0.0.0", "::", "[::]", "0.0.0.0:0"]),
        ("127.0.0.1:9", ["0.0.0.0:9", "[::]:9"]),
        ("a:{}", ["a", "a ", " a\n", "a:0"]),
        ("a:9", ["a:9", "a:9\n"]),
        ("[::1]:{}", ["::1", "[::1]", "[::1]\n", "[::1]:0"]),
        ("[2001:db8::5:9]:{}", ["2001:db8::5:9"]),
        ("[::1]:9", ["[::1]:9"]),
        ("/run/kv.sock", ["/run/kv.sock\n", pathlib.Path("/run/kv.sock")]),
    ],
)
def test_advertise_leaves_what_it_lacks_to_the_listener(expected, forms):
    with socket.create_server(("127.0.0.1", 0)) as server:
        for form in forms:
            assert address.advertised(server, form) == expected.format(server.getsockname()[1])


def test_a_wildcard_is_never_advertised():
    with socket.socket() as server:
        server.bind(("0.0.0.0", 0))  # It never listens.
        for form in (None, "", "0.0.0.0", "0", "[::]"):
            assert address.advertised(server, form) == f"{HOST}:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    "value",
    [
        *("10.0.0.5 172.17.0.1", "a,b", "a\nb", "10.0.0.5/24", "2001:db8::5/64", "http://a", "*"),
        *("7001", ":7001", "a:", "a:70000", "$(POD_IP)", '"a"', 7001, True),
    ],
    ids=repr,
)
def test_what_nobody_could_dial_is_not_advertised(value):
    with pytest.raises((TypeError, ValueError), match=r"^advertise must be one host"):
        address.check_advertise(value)


def test_a_socket_path_has_no_port_to_advertise(home):
    with address.listen(f"{home}/kv.sock") as server:
        assert address.advertised(server, " ") == f"{home}/kv.sock"
        assert address.advertised(server, "proxy:9") == "proxy:9"
        with pytest.raises(ValueError, match="advertise needs a port"):
            address.advertised(server, "proxy")


def test_a_store_and_its_queue_take_these_forms(home):
    with Store(capacity=64e6, dir="~/data\n", disk_capacity="1e9") as store:
        assert store.stats()["capacity"] == 64_000_000
        store.set("a", 1, ttl=datetime.timedelta(hours=1))
        with Store(f" {store.address}\n") as client:
            assert client.get("a") == 1
            with pytest.raises(TypeError, match="timeout"):
                client.get("a", timeout=False)
        with pytest.raises(TypeError, match="ttl"):
            store.set("a", 2, ttl=False)
        with Queue(store, "q", tasks=["t"], max_bytes=1e6, max_tries=1e1) as queue:
            queue.put({"x": [1, 2]})
            assert list(queue.take("t", ["x"], size=2e0, timeout=10)["x"]) == [1, 2]
    assert os.listdir(home) == ["data"]
    for options in ({"address": ""}, {"dir": " "}, {"dir": 3}, {"capacity": NAN}):
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} "):
            Store(**options)
