"""Translates goflow2's JSON, from NetFlow, IPFIX or sFlow. Each event is one direction of a flow."""

from typing import Annotated

import msgspec

from edgeward.records.flow_record import MAX_FIELD_VALUES, Address, Count, FlowRecord, Port, TcpFlags, Text
from edgeward.records.protocols import ETHERNET_HEADER_BYTES, ICMP, ICMP6, TCP, parse_protocol
from edgeward.records.translators.pairing import HalfFlow
from edgeward.records.translators.timestamps import compute_duration

Nanoseconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_FIELD_VALUES["ts"] * 1e9)]


class GoflowEvent(msgspec.Struct, gc=False):
    """A line of goflow2's output, from version 2."""

    src_addr: Address
    dst_addr: Address
    proto: Text | int
    packets: Count
    bytes: Count
    time_flow_start_ns: Nanoseconds
    time_flow_end_ns: Nanoseconds
    time_received_ns: Nanoseconds = 0
    type: Text | int = ""
    sampling_rate: Count = 0
    src_port: Port = 0
    dst_port: Port = 0
    tcp_flags: TcpFlags | None = None
    src_mac: Address | None = None
    dst_mac: Address | None = None

    def translate_event(self) -> HalfFlow | None:
        """Return the event's half flow, or None for a sampled non-IP frame. Raise ValueError if invalid."""
        if not self.src_addr:
            return None
        start, end = round(self.time_flow_start_ns / 1e3) / 1e6, round(self.time_flow_end_ns / 1e3) / 1e6
        sampling_rate, protocol = self.sampling_rate or 1, parse_protocol(str(self.proto))
        link_header_bytes = ETHERNET_HEADER_BYTES * self.packets if self.type == "SFLOW_5" else 0
        if max(self.packets, self.bytes) * sampling_rate > MAX_FIELD_VALUES["src_bytes"]:
            raise ValueError(f"a sampling rate of '{sampling_rate}' makes the counts too large")
        # Exporters put the ICMP type in a port, which would keep an echo request and its reply from pairing.
        has_ports = protocol not in (ICMP, ICMP6)
        record = FlowRecord(
            start,
            compute_duration(start, end),
            self.src_addr,
            self.src_port if has_ports else 0,
            self.dst_addr,
            self.dst_port if has_ports else 0,
            protocol,
            self.packets * sampling_rate,
            0,
            max(self.bytes - link_header_bytes, 0) * sampling_rate,
            0,
            src_flags=self.tcp_flags if protocol == TCP else None,
            src_mac=self.src_mac,
            dst_mac=self.dst_mac,
        )
        return HalfFlow(record, self.time_received_ns / 1e9 or end)
