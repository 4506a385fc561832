"""Values as bytes: a typed header, then raw frames aligned to 64. docs/formats.md is the spec."""

from tensorferry.tensors.decoder import Frame, Instance, decode, lone_tensor, map_frames, outline
from tensorferry.tensors.encoder import (
    Blank,
    Encoded,
    Part,
    Pieced,
    blank_header,
    encode,
    encode_all,
)

__all__ = [
    "Blank",
    "Encoded",
    "Frame",
    "Instance",
    "Part",
    "Pieced",
    "blank_header",
    "decode",
    "encode",
    "encode_all",
    "lone_tensor",
    "map_frames",
    "outline",
]
