import pytest

from edgeward.schemas.traffic_classes import map_label_to_class


@pytest.mark.parametrize(
    ("label", "expected_class"),
    [
        ("DoS attacks-Hulk", "dos"),
        ("DrDoS_DNS", "dos"),
        ("DoS Hulk - Attempted", "benign"),
        ("Web Attack \ufffd Brute Force", "brute-force"),
        ("C&C-HeartBeat", "c2"),
        ("Vulnerability_scanner", "scan"),
        ("No Label", None),
        ("0.0", "benign"),
        ("Fuzzers", "fuzzers"),
    ],
)
def test_data_set_label_maps_to_class(label, expected_class):
    assert map_label_to_class(label) == expected_class
