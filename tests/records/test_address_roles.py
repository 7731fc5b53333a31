import pytest

from edgeward.records.address_roles import BROADCAST, HOME, MULTICAST, REMOTE, AddressClassifier
from support.flows import make_flows


@pytest.mark.parametrize(
    ("address", "expected_role"),
    [
        ("10.1.2.3", HOME),
        ("10.1.2.255", BROADCAST),
        ("198.51.100.127", BROADCAST),
        ("198.51.100.5", HOME),
        ("198.51.100.255", REMOTE),
        ("192.168.1.1", REMOTE),
        ("fd00::1", HOME),
        ("::10.1.2.3", REMOTE),
        ("239.255.255.255", MULTICAST),
        ("ff02::1", MULTICAST),
        ("255.255.255.255", BROADCAST),
    ],
)
def test_role_follows_home_networks_and_sets_lowest_key_bit(address, expected_role):
    classifier = AddressClassifier(["10.0.0.0/8", "198.51.100.0/25", "fd00::/8"])
    roles, keys = classifier.classify_addresses(make_flows({"dst_ip": address}).rows["dst_ip"])
    assert (roles[0], int(keys[0]) % 2) == (expected_role, expected_role == HOME)
