"""Peers with different wire versions refuse each other, and each says which side to upgrade."""

import pytest

from tensorferry.net import auth
from tests.handoff.sides import Side, Spec
from tests.support import eventually, run_python

DIAL = """
import sys
from tensorferry import Store, Unavailable
from tensorferry.net import auth
auth.PROTOCOL = int(sys.argv[2])
try:
    Store(sys.argv[1])
except Unavailable as error:
    print(error)
"""


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(
    ("step", "says_caller", "says_listener"),
    [(1, "the peer", "this process"), (-1, "this process", "the peer")],
)
def test_both_sides_name_both_versions(
    request, closing, caplog, encrypted, step, says_caller, says_listener
):
    if encrypted:
        request.getfixturevalue("tls")
    address, ours = closing(Side(Spec())).endpoint.address, auth.PROTOCOL
    text = "speaks wire version {}, and this process speaks {}. Upgrade tensorferry in {}."
    assert text.format(ours, ours + step, says_caller) in run_python(DIAL, address, ours + step)
    eventually(lambda: text.format(ours + step, ours, says_listener) in caplog.text)
