"""Tokens in files, which change while processes run."""

import os

import pytest

from tensorferry import Store, Unauthorized, make_ticket
from tensorferry.net import tokens
from tensorferry.net.dial import probe
from tensorferry.net.tokens import Token
from tests.cluster.loopback import LocalDirectory, LocalNode
from tests.cluster.rig import SERVER
from tests.handoff.sides import hand_over, join
from tests.support import eventually


class Secret:
    """A folder that changes as one that Kubernetes has mounted does."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._versions = folder, monkeypatch, 0
        folder.mkdir()
        self.write(token="old")
        self.use()

    def use(self):
        """For whatever is made from now on."""
        self._monkeypatch.setenv("TENSORFERRY_TOKEN", "")
        self._monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(self.folder))

    def write(self, **files):
        self._versions += 1
        (version := self.folder / f"..{self._versions}").mkdir()
        for name, text in files.items():
            (version / name).write_text(text)
        (self.folder / "..next").symlink_to(version.name)
        os.replace(self.folder / "..next", self.folder / "..data")
        linked = {path.name for path in self.folder.glob("[!.]*")}
        for name in files.keys() - linked:
            (self.folder / name).symlink_to(f"..data/{name}")
        for name in linked - files.keys():
            (self.folder / name).unlink()


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "REREAD_SECONDS", 0)
    return Secret(tmp_path / "secret", monkeypatch)


def accepts(address, token):
    try:
        probe(address, Token(token))
    except Unauthorized:
        return False
    return True


def test_every_step_of_a_replacement_keeps_connections_and_tickets_working(
    secret, here, tmp_path, monkeypatch
):
    prefill, prefills_token = here("tcp"), Token()
    other = Secret(tmp_path / "other", monkeypatch)
    _, decode = join(prefill, here("tcp"))
    both, new = {"token": "old", "token_2": "new"}, {"token_2": "new"}
    for number, (host, files) in enumerate(
        [(secret, both), (other, both), (other, new), (secret, new)]
    ):
        prefill.compute(request := f"request {number}")
        tickets = prefill.offer(request)
        host.write(**files)
        decode.wipe()
        decode.fetch(request, tickets)
        decode.wait(request)
        assert decode.has(request)
        probe(decode.endpoint.address, prefills_token)
        hand_over(prefill, decode, f"written {number}")
    for side in (prefill, decode):
        assert [accepts(side.endpoint.address, each) for each in ("old", "new")] == [False, True]


def test_a_ticket_ends_with_its_token_and_an_accepted_issuer_does_not(secret, here):
    prefill, decode = here("tcp"), here("tcp")
    issuer, unseen = prefill.endpoint.issuer, decode.endpoint.issuer
    early = make_ticket(issuer, "early")
    secret.write(token="new")
    for refused in (lambda: decode.fetch("early", [early]), lambda: make_ticket(unseen, "r")):
        with pytest.raises(Unauthorized):
            refused()
    prefill.compute("r")
    decode.fetch("r", prefill.offer("r", tickets=[make_ticket(issuer, "r")]))
    decode.wait("r")
    assert decode.has("r")


def test_only_files_named_token_count(secret, here):
    for count in (0, tokens.MAX_TOKENS + 1):
        secret.write(**{f"token{n}": str(n) for n in range(count)})
        with pytest.raises(Unauthorized, match=f"names start with 'token', and has {count}"):
            Token()
    secret.write(**{"token": "old", "ca.crt": "public"})
    (secret.folder / "token_removed").symlink_to("..data/token_removed")
    address = here().endpoint.address
    assert [accepts(address, each) for each in ("old", "public")] == [True, False]


def test_a_token_ends_when_its_file_is_emptied(secret, here):
    address = here().endpoint.address
    secret.write(token="\n", token2="new")
    assert [accepts(address, each) for each in ("old", "new")] == [False, True]


def test_the_most_tokens_fit_the_handshake(secret, here):
    secret.write(**{f"token{n}": str(n) for n in range(tokens.MAX_TOKENS)})
    address = here().endpoint.address
    assert all(accepts(address, each) for each in (None, "0", str(tokens.MAX_TOKENS - 1)))


def test_a_single_file_is_followed_and_a_broken_one_changes_nothing(
    secret, here, monkeypatch, caplog
):
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(secret.folder / "token"))
    address = here().endpoint.address
    for files in ({"token": ""}, {}):
        secret.write(**files)
        assert accepts(address, "old")
        assert accepts(address, None)
    assert caplog.text.count("Keeping the tokens that were read before") == 2
    secret.write(token="two\nlines")
    assert [accepts(address, each) for each in ("old", "two", "two\nlines")] == [False, False, True]


def test_an_embedded_node_follows_its_owners_tokens(secret):
    with Store(capacity="1MiB") as store:
        secret.write(token="new")
        eventually(lambda: accepts(store.address, "new"))
        assert not accepts(store.address, "old")
        store.set("key", 1)
        assert store.get("key") == 1


@pytest.mark.slow
@pytest.mark.skipif(not SERVER, reason="it needs valkey-server or redis-server")
def test_a_cluster_serves_throughout_a_replacement(secret, closing, request):
    directory = closing(LocalDirectory())
    nodes = [LocalNode(directory.url) for _ in range(3)]
    for node in nodes:
        request.addfinalizer(node.close)
        node.start()
    steps = [
        ({"token": "old", "token_2": "new"}, [True, True]),
        ({"token_2": "new"}, [False, True]),
    ]
    nodes[0].store.set("key", bytes(100_000))
    for reader, (files, accepted) in zip(nodes[1:], steps, strict=True):
        secret.write(**files)
        for address in (node.store.address for node in nodes):
            eventually(lambda a=address, x=accepted: [accepts(a, t) for t in ("old", "new")] == x)
        assert reader.store.get("key") == bytes(100_000)  # Its first connection to the holder.
