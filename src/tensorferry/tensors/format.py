"""Tags and constants of the value format."""

import struct
from collections import OrderedDict

MAX_DEPTH = 100

LIST, TUPLE, DICT, ORDERED_DICT, TENSOR, BYTES, TEXT, BIG_INT, COMPLEX, SCALAR = range(10)
MAGIC = b"TFVALUE\1"  # The last byte is the version.
PREFIX = struct.Struct("<8sQ")
SEQUENCES = {list: LIST, tuple: TUPLE}
MAPPINGS = {dict: DICT, OrderedDict: ORDERED_DICT}
