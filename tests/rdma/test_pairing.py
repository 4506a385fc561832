import pytest

from tensorferry.transfer.rdma.pairing import Port, pair, pair_with_spares


def ports(prefix, networks):
    return [Port(f"{prefix}{number}", network) for number, network in enumerate(networks)]


def on_rails(numbers, near=None):
    """InfiniBand gives isolated rails the same subnet prefix."""
    return [Port(str(n), "ib fe80::/64", None, near not in (None, n)) for n in numbers]


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (["roce a", "roce b"], ["roce b", "roce a"], [(0, 1), (1, 0)]),
        (["roce a", "roce b"], ["roce c", "roce d"], [(0, 0), (1, 1)]),
        (["ib a"], ["ib a", "ib a"], [(0, 0), (0, 1)]),
        (["ib a", "roce a", "roce ::"], ["roce b"], [(1, 0)]),
    ],
)
@pytest.mark.parametrize("their_name", ["a", "b"])
def test_ports_are_paired_by_subnet_and_never_across_kinds(ours, theirs, pairs, their_name):
    expected = [(f"a{one}", f"{their_name}{other}") for one, other in pairs]
    assert pair(ports("a", ours), ports(their_name, theirs)) == expected


def test_with_one_nic_down_the_others_stay_on_their_rails():
    whole, lacking = on_rails([0, 1, 2, 3]), on_rails([0, 2, 3])
    assert pair(whole, lacking) == [("0", "0"), ("1", "0"), ("2", "2"), ("3", "3")]
    assert pair(lacking, whole) == [("0", "0"), ("0", "1"), ("2", "2"), ("3", "3")]
    assert pair(on_rails([0, 1]), on_rails([0, 2])) == [("0", "0"), ("1", "2")]


def test_gpus_on_isolated_rails_meet_through_spare_ports():
    ours, theirs = on_rails(range(4), near=0), on_rails(range(4), near=3)
    assert (failed := pair(ours, theirs)) == [("0", "3")]
    assert pair_with_spares(ours, theirs, failed) == [("0", "0"), ("3", "3")]
    assert pair_with_spares(ours[:1], theirs[3:], failed) == []


@pytest.mark.parametrize(("theirs", "pairs"), [(1, [("a", "a")]), (None, [("a", "a")]), (2, [])])
def test_ports_in_different_partitions_are_not_paired(theirs, pairs):
    assert pair([Port("a", "ib a", 1)], [Port("a", "ib a", theirs)]) == pairs
