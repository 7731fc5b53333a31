from edgeward.records.dns_cache import DnsLookup, DnsLookupCache
from support.flows import BASE_RECORD, make_flows

SRC_IP, DST_IP = BASE_RECORD["src_ip"], BASE_RECORD["dst_ip"]


def test_name_depends_on_flow_time_and_oldest_entry_is_evicted():
    cache = DnsLookupCache(capacity=2)
    cache.add_lookup(DnsLookup(0, SRC_IP, "evicted.example", ["203.0.113.1"]))
    cache.add_lookup(DnsLookup(0, SRC_IP, "other.example", ["203.0.113.2"]))
    for timestamp, name in [(200, "new.example"), (100, "old.example")]:
        cache.add_lookup(DnsLookup(timestamp, SRC_IP, name, [DST_IP]))
    flows = cache.fill_dst_names(make_flows({"ts": 50}, {"ts": 150}, {"ts": 250}, {"dst_ip": "203.0.113.1"}))
    assert flows.get_column("dst_name").tolist() == [None, "old.example", "new.example", None]
