import numpy as np
import pytest

from edgeward.base.service_key import decode_service_key
from edgeward.records.services import compute_service_key


@pytest.mark.parametrize(
    ("protocol", "port", "expected_key"), [(6, 502, 393_718), (17, 65_535, 1_179_647), (1, 8, 65_536)]
)
def test_service_key_keeps_its_stored_value(protocol, port, expected_key):
    service_key = compute_service_key(np.uint8(protocol), np.uint16(port))
    assert (type(service_key), service_key) == (int, expected_key)


def test_decoding_ignores_flag_bits():
    assert decode_service_key(1 << 24 | 393_718) == (6, 502)
