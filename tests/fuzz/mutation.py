"""Changes that keep an input well-formed, so that they get past the decoder to our own code."""

import copy
import json
import random

import msgspec

MSGPACK = msgspec.msgpack.decode, msgspec.msgpack.encode
JSON = json.loads, lambda tree: json.dumps(tree).encode()

_NUMBERS = [
    *range(-2, 10),
    64,
    -(2**63),
    *(2**n + d for n in (16, 31, 40, 62, 63) for d in (-1, 0)),
]
_TEXTS = ["", "\0", "é" * 300, "O", "V0", "U1", "i4,i4", "float8", "bfloat16", "keys", "tcp", "shm"]
_OTHERS = [None, True, False, 0.5, 1e308, float("nan"), float("inf"), [], [[]], {}, 2**64 - 1]


def mutate(data, seed, format):
    """None leaves it to the fuzzer's own changes, which know nothing of the format."""
    rng, (decode, encode) = random.Random(seed), format
    try:
        root = [decode(data)]
        for _ in range(rng.choice([1, 1, 2, 4])):
            _change(root, rng)
        return encode(root[0]) if rng.random() < 0.8 else None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError):
        return None


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], list | dict):
            yield from _places(node[key])


def _change(root, rng):
    places = list(_places(root))
    (parent, key), (donor, donated) = rng.choices(places, k=2)
    old, dice = parent[key], rng.random()
    if dice < 0.1 and parent is not root:
        del parent[key]
    elif dice < 0.2 and isinstance(parent, list):
        parent.insert(rng.randrange(len(parent) + 1), copy.deepcopy(old))
    elif dice < 0.3:
        parent[key] = copy.deepcopy(donor[donated])
    elif dice < 0.4:
        parent[key] = copy.deepcopy(rng.choice(_OTHERS))
    elif isinstance(old, bool):
        parent[key] = not old
    elif isinstance(old, str):
        parent[key] = rng.choice(_TEXTS)
    elif isinstance(old, bytes):
        at, word = rng.randrange(len(old) // 8 + 1) * 8, rng.choice(_NUMBERS) % 2**64
        parent[key] = rng.choice([old[:at], old[:at] + word.to_bytes(8, "little") + old[at + 8 :]])
    elif isinstance(old, list | dict) and old:
        _change([old], rng) if dice < 0.9 else old.clear()
    else:
        parent[key] = rng.choice(_NUMBERS)
