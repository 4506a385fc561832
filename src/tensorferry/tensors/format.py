"""Tags and constants of the value format."""

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_DEPTH = 100

LIST, TUPLE, DICT, ORDERED_DICT, TENSOR, BYTES, TEXT, BIG_INT, COMPLEX, SCALAR = range(10)
INSTANCE = 10
# The last byte is the version. A value has the lowest that can hold it, for older readers.
MAGIC, MAGIC_WITH_INSTANCES = b"TFVALUE\1", b"TFVALUE\2"
PREFIX = struct.Struct("<8sQ")
SEQUENCES = {list: LIST, tuple: TUPLE}
MAPPINGS = {dict: DICT, OrderedDict: ORDERED_DICT}


class StoredClass(NamedTuple):
    """An instance is stored as its class's name, and the state that `pack` gives."""

    name: str
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
