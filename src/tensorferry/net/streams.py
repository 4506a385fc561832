"""How many TCP connections carry a large transfer. Clouds cap each flow far below the NIC."""

from tensorferry.arguments import integer_variable

MAX_STREAMS = 64


def tcp_streams() -> int:
    return integer_variable("TENSORFERRY_TCP_STREAMS", 4, 1, MAX_STREAMS)
