"""Connection tracking: report timing, endpoint roles, statistics and table overflow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward.inputs.meter.flow_meter import FlowMeter
from edgeward.inputs.meter.frames import parse_frame_blocks
from edgeward.inputs.meter.pcap import PcapParser
from support.packets import (
    ACK,
    DEVICE,
    DEVICE_MAC,
    FIN,
    PSH,
    ROUTER_MAC,
    RST,
    SERVER,
    START_TIMESTAMP,
    SYN,
    build_client_frame,
    build_ethernet,
    build_ip,
    build_pcap,
    build_server_frame,
    build_udp,
    meter_capture,
    meter_frames,
)

HANDSHAKE = [
    (0, build_client_frame(SYN)),
    (0.01, build_server_frame(SYN | ACK)),
    (0.02, build_client_frame(ACK)),
]


def summarize_records(records):
    """Return the source address, age and packet count in each direction, for each record."""
    return [(record.src_ip, record.age, record.src_pkts, record.dst_pkts) for record in records]


def build_udp_frame(src, src_port, dst, dst_port):
    return build_ethernet(build_ip(src, dst, 17, build_udp(src_port, dst_port)))


def test_short_connection_produces_one_record():
    (record,) = meter_frames(
        build_client_frame(SYN),
        build_server_frame(SYN | ACK),
        build_client_frame(PSH | ACK, b"hello"),
        build_server_frame(FIN | ACK),
        build_client_frame(FIN | ACK),
    )
    assert (record.ts, record.duration, record.age) == (START_TIMESTAMP, 0.04, 0)
    assert (record.src_pkts, record.dst_pkts, record.src_bytes, record.dst_bytes) == (3, 2, 125, 80)
    assert (record.src_flags, record.dst_flags) == (SYN | PSH | ACK | FIN, SYN | ACK | FIN)


def test_statistics_match_numpy():
    rng = np.random.default_rng(0)
    times, sizes = np.sort(rng.integers(0, 900_000, 30)) / 1e6, rng.integers(0, 1400, 30)
    is_from_client = np.arange(30) % 3 == 0
    frames = [
        build_client_frame(PSH | ACK, bytes(size)) if from_client else build_server_frame(ACK, bytes(size))
        for size, from_client in zip(sizes.tolist(), is_from_client, strict=True)
    ]
    (record,) = meter_capture(build_pcap(zip(times, frames, strict=True)))
    expected = {}
    for prefix, selection in (("src_", is_from_client), ("dst_", ~is_from_client), ("", slice(None))):
        for quantity, values in (("size", sizes[selection] + 40), ("gap", np.diff(times[selection]))):
            expected |= {
                f"{prefix}{quantity}_{statistic}": getattr(values, statistic)()
                for statistic in ("min", "mean", "std", "max")
            }
        if prefix:
            flags = dict.fromkeys(("fin", "syn", "rst", "urg"), 0)
            flags |= {
                "ack": selection.sum(),
                "psh": (selection & is_from_client).sum(),
                "payload": (sizes[selection] > 0).sum(),
            }
            expected |= {f"{prefix}{name}_pkts": count for name, count in flags.items()}
            expected[f"{prefix}payload_bytes"] = sizes[selection].sum()
    assert record.stats == pytest.approx(expected, abs=2e-6)


def test_long_connection_keeps_roles_across_reports():
    pushes = [(time, build_server_frame(PSH | ACK, b"x")) for time in (10, 20, 45, 90_000)]
    records = meter_capture(build_pcap(HANDSHAKE + pushes))
    assert summarize_records(records) == [
        (DEVICE, 0, 2, 1),
        (DEVICE, 10, 0, 2),
        (DEVICE, 45, 0, 1),
        (DEVICE, 90_000, 0, 1),
    ]
    assert {(record.ts - record.age, record.src_mac, record.dst_mac) for record in records} == {
        (START_TIMESTAMP, DEVICE_MAC, ROUTER_MAC)
    }


@pytest.mark.parametrize(
    ("timed_frames", "report_start"),
    [
        ([(0, build_client_frame(SYN))], 0),
        ([*HANDSHAKE, *((100 + i / 1000, build_client_frame(ACK)) for i in range(300))], 100),
        ([*HANDSHAKE, (100, build_client_frame(FIN | ACK))], 100),
    ],
    ids=["new", "flooded", "closed"],
)
def test_urgent_report_is_emitted_within_two_seconds_on_idle_link(timed_frames, report_start):
    meter = FlowMeter()
    (block,) = parse_frame_blocks(PcapParser(), [build_pcap(timed_frames)])
    assert all(
        flows.rows["ts"].max() < START_TIMESTAMP + report_start for flows in meter.process_block(block)
    )
    assert not list(meter.advance_clock(START_TIMESTAMP + report_start + 0.9))
    (flows,) = meter.advance_clock(START_TIMESTAMP + report_start + 1.5)
    assert flows.rows["ts"].tolist() == [START_TIMESTAMP + report_start]
    assert not list(meter.flush_reports())


def test_retransmitted_syn_continues_connection_and_new_syn_restarts_it():
    timed_frames = [
        (0, build_client_frame(SYN, seq=1)),
        (3, build_client_frame(SYN, seq=1)),
        (4, build_client_frame(SYN, seq=2)),
        (4.1, build_server_frame(RST | ACK)),
    ]
    records = meter_capture(build_pcap([*timed_frames, (4.5, build_client_frame(SYN, seq=2))]))
    assert summarize_records(records) == [
        (DEVICE, 0, 1, 0),
        (DEVICE, 3, 1, 0),
        (DEVICE, 0, 1, 1),
        (DEVICE, 0, 1, 0),
    ]


def test_udp_connection_restarts_after_idle_timeout_with_same_roles():
    request = build_udp_frame(DEVICE, 7000, SERVER, 9000)
    response = build_udp_frame(SERVER, 9000, DEVICE, 7000)
    records = meter_capture(build_pcap([(0, request), (0.1, response), (600, response), (600.1, request)]))
    assert summarize_records(records) == [(DEVICE, 0, 1, 1)] * 2


@pytest.mark.parametrize("ports", [(41040, 1883), (1025, 8883), (4000, 50000)])
@pytest.mark.parametrize("first_index", [0, 1])
def test_client_is_inferred_when_capture_starts_mid_connection(ports, first_index):
    frames = [build_client_frame(ACK, ports=ports), build_server_frame(PSH | ACK, b"x", ports=ports)]
    (record,) = meter_frames(frames[first_index], frames[1 - first_index])
    assert (record.src_ip, record.src_port, record.src_mac, record.src_bytes) == (
        DEVICE,
        ports[0],
        DEVICE_MAC,
        40,
    )


def test_syn_captured_after_syn_ack_identifies_client():
    assert summarize_records(
        meter_frames(build_server_frame(SYN | ACK), build_client_frame(SYN), build_client_frame(ACK))
    ) == [(DEVICE, 0, 2, 1)]


def test_unsolicited_response_has_reflector_as_source():
    records = meter_frames(
        build_server_frame(SYN | ACK), build_client_frame(RST), build_udp_frame(SERVER, 53, DEVICE, 40000)
    )
    assert summarize_records(records) == [(SERVER, 0, 1, 1), (SERVER, 0, 1, 0)]


def test_backward_clock_reset_does_not_delay_reports():
    timed_frames = [
        (9000, build_client_frame(SYN)),
        (0, build_client_frame(SYN, ports=(5, 6))),
        (2, build_client_frame(SYN, ports=(7, 8))),
    ]
    (block,) = parse_frame_blocks(PcapParser(), [build_pcap(timed_frames)])
    (flows,) = FlowMeter().process_block(block)
    assert flows.rows["src_port"].tolist() == [41040, 5]


@pytest.mark.parametrize("jump_seconds", [-4e8, 4e8])
def test_clock_jump_restarts_connection_with_same_roles(jump_seconds):
    records = meter_capture(build_pcap([*HANDSHAKE, (jump_seconds, build_server_frame(ACK))]))
    assert sorted(summarize_records(records)) == [(DEVICE, 0, 0, 1), (DEVICE, 0, 2, 1)]


def test_table_overflow_preserves_packet_count_and_established_connection():
    header, syn = build_pcap([]), np.frombuffer(build_pcap([(150, build_client_frame(SYN))])[24:], np.uint8)
    flood = np.tile(syn, (400_000, 1))
    flood[:, 42:46] = np.arange(len(flood), dtype=">u4").view(np.uint8).reshape(-1, 4)  # the source address
    before = build_pcap([*HANDSHAKE, (100, build_client_frame(ACK))])
    after = build_pcap([(300, build_server_frame(ACK))]).removeprefix(header)
    meter = FlowMeter()
    row_batches = [
        flows.rows
        for block in parse_frame_blocks(PcapParser(), [before, flood.tobytes(), after])
        for flows in meter.process_block(block)
    ]
    rows = np.concatenate([*row_batches, *(flows.rows for flows in meter.flush_reports())])
    assert rows["src_pkts"].sum() + rows["dst_pkts"].sum() == 400_005
    assert rows[-1][["src_port", "age", "dst_pkts"]].tolist() == (41040, 300, 1)


PACKET_STRATEGY = st.tuples(
    st.sampled_from([0, 0.001, 0.4, 5, 100, -3, -100]),
    st.sampled_from([build_client_frame, build_server_frame]),
    st.integers(0, 63),
    st.integers(0, 200),
    st.integers(1, 12),
)


@given(st.lists(PACKET_STRATEGY, max_size=80), st.integers(30, 500), st.sampled_from([4, 64]))
def test_each_packet_is_counted_once_for_any_chunk_size(packets, chunk_size, max_open_reports):
    times = np.cumsum([packet[0] for packet in packets]).tolist()
    frames = [
        build_frame(flags, bytes(size), ports=(port, 80)) for _, build_frame, flags, size, port in packets
    ]
    capture = build_pcap(zip(times, frames, strict=True))
    records = meter_capture(capture, max_open_reports=max_open_reports, packet_bytes=True)
    assert sum(record.src_pkts + record.dst_pkts for record in records) == len(packets)
    device_byte_count = sum(
        record.src_bytes if record.src_ip == DEVICE else record.dst_bytes for record in records
    )
    assert device_byte_count == sum(
        40 + size for _, build_frame, _, size, _ in packets if build_frame is build_client_frame
    )
    chunked_records = meter_capture(
        capture, chunk_size=chunk_size, max_open_reports=max_open_reports, packet_bytes=True
    )
    assert sorted(map(repr, chunked_records)) == sorted(map(repr, records))
