import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edgeward.base.addresses import pack_ip
from edgeward.records.ip_columns import pack_ip_column

OCTETS = st.integers(0, 255).map(str) | st.sampled_from(["", "00", "01", "256", "1000", " 1", "1\n", "٣"])
ADDRESS_TEXTS = (
    st.ip_addresses().map(str) | st.lists(OCTETS, min_size=3, max_size=5).map(".".join) | st.text(max_size=8)
)


@given(ADDRESS_TEXTS)
@example("1.2.3.4\n5.6.7.8")
@example("fe80::1%\n")
@example("1.2.3.4\0")
@example("1.2.3.\ud800")
def test_column_packing_matches_pack_ip(text):
    texts = ["10.0.0.1", text, "255.255.255.255", "::1"]
    try:
        expected = b"".join(map(pack_ip, texts))
    except ValueError:
        with pytest.raises(ValueError, match="is not an IP address"):
            pack_ip_column(texts)
    else:
        assert pack_ip_column(texts).tobytes() == expected


def test_empty_input_gives_empty_column():
    assert pack_ip_column([]).shape == (0, 16)
