"""All that a stranger can reach: both halves of the token's proof. Neither may be convinced."""

from tensorferry.net import auth
from tensorferry.net.wire import Refusal
from tests.fuzz.conversation import Conversation, script


def seeds():
    return [
        script([auth.Answer(b"n" * 16, b"p" * 32)]),
        script([auth.Challenge(auth.PROTOCOL, b"n" * 16), auth.Welcome(b"i" * 16, b"p" * 32)]),
        script([auth.Challenge(auth.PROTOCOL, b"n" * 16), Refusal("Unauthorized", "No.")]),
        b"\x00\x04\x00\x00GET / HTTP/1.1\r\n",
    ]


def check(data):
    token = auth.Token()
    for half in (
        lambda wire: auth.admit(wire, token, b"i"),
        lambda wire: auth.present(wire, token),
    ):
        with Conversation(data) as conversation:
            assert not conversation.begin(half)
