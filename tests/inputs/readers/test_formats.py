"""Each tabular format's units and labels, on sample rows and on the public files."""

from collections import Counter

import pytest

from edgeward.inputs.readers.sources import InputSource, find_missing_fields, read_source
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from edgeward.schemas.traffic_classes import map_label_to_class
from support.commands import invoke_cli_error
from support.flows import BASE_RECORD
from support.logs import ZEEK_CONN_LOG, format_table

SRC_IP, DST_IP = BASE_RECORD["src_ip"], BASE_RECORD["dst_ip"]
BIDIRECTIONAL_RECORD = BASE_RECORD | {"duration": 1.5, "dst_pkts": 2, "dst_bytes": 100}
SAMPLES_BY_FORMAT = {  # header, row, and differences from BIDIRECTIONAL_RECORD
    "CIC-IDS2018": (
        "Src IP,Src Port,Dst IP,Dst Port,Protocol,Timestamp,Flow Duration,Tot Fwd Pkts,Tot Bwd Pkts,"
        "TotLen Fwd Pkts,TotLen Bwd Pkts,Fwd Header Len,Bwd Header Len,Pkt Size Avg,Label",
        f"{SRC_IP},41040,{DST_IP},23,6,14/11/2023 10:13:20.25 PM,1500000,3,2,24,20,96,-83885125,Infinity,Bot",
        {"label": "Bot"},
    ),
    "NF-v3": (
        "FLOW_START_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,IN_BYTES,IN_PKTS,"
        "OUT_BYTES,OUT_PKTS,FLOW_DURATION_MILLISECONDS,Label,Attack",
        f"1700000000250,{SRC_IP},41040,{DST_IP},23,6,180,3,100,2,1500,1,Theft",
        {"label": "Theft"},
    ),
    "NF-v2": (
        "PROTOCOL,IN_BYTES,IN_PKTS,OUT_BYTES,OUT_PKTS,FLOW_DURATION_MILLISECONDS,L4_SRC_PORT,L4_DST_PORT",
        "6,180,3,100,2,4293467,41040,23",
        {"ts": 0, "src_ip": "0.0.0.0", "dst_ip": "0.0.0.0"},
    ),
    "NF-v1": (
        "IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,L7_PROTO,IN_BYTES,OUT_BYTES,IN_PKTS,OUT_PKTS,"
        "TCP_FLAGS,FLOW_DURATION_MILLISECONDS,Label,Attack,Dataset",
        f"{SRC_IP},41040,{DST_IP},23,6,77.0,180,100,3,2,27,4293467,1,Reconnaissance,NF-BoT-IoT",
        {"ts": 0, "label": "Reconnaissance"},
    ),
    **{
        f"cicflowmeter from PyPI, in {unit}": (
            "src_ip,dst_ip,src_port,dst_port,protocol,timestamp,flow_duration,flow_pkts_s,tot_fwd_pkts,"
            "tot_bwd_pkts,totlen_fwd_pkts,totlen_bwd_pkts,pkt_len_min,pkt_len_mean,pkt_size_avg",
            f"{SRC_IP},{DST_IP},41040,23,6,2023-11-14 22:13:20,{duration},3.3333,3,2,222,128,54,70.0,70.0",
            {"ts": 1700000000},
        )
        for unit, duration in [("seconds", 1.5), ("microseconds", 1.5e6)]
    },
    "CICFlowMeter with no Flow ID, and payloads as long as frames": (
        "Src IP,Dst IP,Src Port,Dst Port,Protocol,Flow Duration,Tot Fwd Pkts,Tot Bwd Pkts,TotLen Fwd Pkts,"
        "TotLen Bwd Pkts,Pkt Len Min,Pkt Len Mean,Pkt Size Avg",
        f"{SRC_IP},{DST_IP},41040,23,17,1500000,3,2,150,100,50,50.0,60.0",
        {"ts": 0, "proto": 17, "src_bytes": 234, "dst_bytes": 156},
    ),
    "UNSW-NB15 with its TTLs dropped": (
        "dur,proto,spkts,dpkts,sbytes,dbytes,sload,attack_cat",
        "1.5,tcp,3,2,180,100,640.0,Worms",
        {"ts": 0, "src_ip": "0.0.0.0", "dst_ip": "0.0.0.0", "src_port": 0, "dst_port": 0, "label": "Worms"},
    ),
    "nfstream": (
        "src_ip,src_mac,src_port,dst_ip,dst_port,protocol,bidirectional_first_seen_ms,bidirectional_duration_ms,"
        "src2dst_packets,src2dst_bytes,dst2src_packets,dst2src_bytes,application_name",
        f'"{SRC_IP}","AA:00:00:00:00:01",41040,"{DST_IP}",23,6,1700000000250,1500,3,222,2,128,"Telnet"',
        {"src_mac": "aa:00:00:00:00:01", "service": "telnet"},
    ),
    "TON_IoT": (
        "ts,src_ip,src_port,dst_ip,dst_port,proto,duration,src_bytes,conn_state,src_pkts,src_ip_bytes,dst_pkts,"
        "dst_ip_bytes,label,type",
        f"1700000000.25,{SRC_IP},41040,{DST_IP},23,tcp,1.5,24,SF,3,180,2,100,1,xss",
        {"label": "xss"},
    ),
    "Argus": (
        "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,TotPkts,TotBytes,SrcBytes,Label",
        f"2023/11/14 22:13:20.250000,1.5,tcp,{SRC_IP},41040,{DST_IP},23,5,350,222,flow=From-Botnet-V42-TCP",
        {"label": "Botnet"},
    ),
    "LUFlow": (
        "avg_ipt,bytes_in,bytes_out,dest_ip,dest_port,num_pkts_out,num_pkts_in,proto,src_ip,src_port,"
        "time_start,duration",
        "52.5,20,60,15169,23,3,2,6,786,41040,170000000025,1.5",
        {"src_ip": "10.0.3.18", "dst_ip": "240.0.59.65"},
    ),
    "Westermo": (
        "sAddress,rAddress,protocol,start,duration,sPackets,rPackets,sBytesSum,rBytesSum,IT_M_Label,NST_M_Label",
        f"{SRC_IP},{DST_IP},IPV4-TCP,1700000000.25,1.5,3,2,180,100,BAD-SSH,Normal",
        {"src_port": 0, "dst_port": 0, "label": "Normal"},
    ),
    "Edge-IIoTset": (
        "frame.time,ip.src_host,ip.dst_host,arp.opcode,tcp.dstport,tcp.flags,tcp.len,tcp.srcport,mqtt.hdrflags",
        f" 2021 22:14:30.939803000 ,{SRC_IP},{DST_IP},0.0,23.0,0x00000018,140.0,41040.0,0.0",
        {"ts": 0, "duration": 0, "src_pkts": 1, "dst_pkts": 0, "dst_bytes": 0, "src_flags": 24},
    ),
}
TIMES_AND_ADDRESSES = {"times", "addresses"}
PUBLISHED_CLASS_COUNTS = {  # by file: flows of each class, and the missing fields
    "iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz": (
        {"dos": 14394, "c2": 6706, "benign": 1923, "scan": 122},
        set(),
    ),
    "iot23/CTU-IoT-Malware-Capture-20-1.pipe.csv.gz": ({"benign": 3193, "c2": 16}, set()),
    "ctu_mixed/008.conn.log.labeled.gz": ({"attack": 4201, "benign": 1402, None: 60}, set()),
    "unsw_nb15/raw_contiguous_10k.csv.gz": (
        {"benign": 9327, "exploit": 274, "scan": 99, "malware": 2},
        set(),
    ),
    "unsw_nb15/partition_82332.csv.gz": (
        {"benign": 37000, "generic": 18871, "malware": 627},
        TIMES_AND_ADDRESSES,
    ),
    "cicids2017/mlcve_sample_12k.csv.gz": (
        {"benign": 9637, "dos": 1601, "brute-force": 68},
        TIMES_AND_ADDRESSES,
    ),
    "ton_iot/train_test_network.parquet": ({"benign": 50000, "dos": 40000, "mitm": 1043}, {"times"}),
    "nf_bot_iot_v2/botiot_reduced.csv.gz": ({"dos": 251556, "scan": 25907, "exfiltration": 33}, {"times"}),
    "luflow/2020.12.28.csv.gz": ({"benign": 46157, "attack": 2926, None: 2632}, set()),
}
PUBLIC_FILE_ROW_COUNTS = {
    "westermo/output_right.csv.gz": 4720,
    "edge_iiotset/OS_Fingerprinting_attack.csv.gz": 1001,
    "formats/argus.binetflow.gz": 99,
    "formats/nfstream.csv.gz": 1177,
    "formats/zeek_conn_tsv.log.gz": 92,
    "formats/zeek_conn_json.log.gz": 576,
    "formats/suricata_eve.json.gz": 5000,
    "formats/goflow2_ipfix.json.gz": 500,
}


def read_valid_flows(path):
    rejections = RejectionCounter()
    flows = FlowBatch.concatenate_batches(list(read_source(InputSource(path), rejections)))
    assert rejections.rejected_count == 0, rejections.format_summary()
    return flows, rejections


@pytest.mark.parametrize("name", SAMPLES_BY_FORMAT)
def test_every_format_converts_to_the_same_units(convert_text, name):
    header, row, overrides = SAMPLES_BY_FORMAT[name]
    (record,), _ = convert_text(f"{header}\n{row}\n")
    record.pop("stats", None)
    assert record == BIDIRECTIONAL_RECORD | overrides


def test_unsw_without_header_is_read_with_hexadecimal_ports(convert_text):
    cells = ["0"] * 49
    cells[:10] = [SRC_IP, "0x20205321", DST_IP, "-", "icmp", "INT", "1.5", "180", "0", "254"]
    cells[13], cells[16], cells[28], cells[47:] = "-", "3", "1700000000.25", [" Fuzzers ", "1"]
    (record,), _ = convert_text(",".join(cells))
    assert {name: value for name, value in record.pop("stats").items() if value} == {
        "sttl": 254,
        "state_int": 1,
    }
    assert record == BASE_RECORD | {
        "duration": 1.5,
        "src_port": 0x5321,
        "dst_port": 0,
        "proto": 1,
        "label": "Fuzzers",
    }


def test_stats_exclude_ids_labels_and_unlisted_columns(convert_text):
    header, row, _ = SAMPLES_BY_FORMAT["CIC-IDS2018"]
    (record,), _ = convert_text(f"Unnamed: 0,id,{header},Attempted Category,is_attack\n7,7,{row},-1,1\n")
    assert set(record["stats"]) == {"pkt_size_avg", "fwd_header_len", "bwd_header_len"} | {
        f"total_len_{direction}_pkts" for direction in ("fwd", "bwd")
    }


def test_column_map_overrides_field_of_known_format(convert_text):
    header, row, _ = SAMPLES_BY_FORMAT["Westermo"]
    assert convert_text(f"{header}\n{row}\n", "--map=label=IT_M_Label")[0][0]["label"] == "BAD-SSH"


def test_cicflowmeter_low_hour_without_evidence_is_ambiguous(convert_text):
    header, row, _ = SAMPLES_BY_FORMAT["CIC-IDS2018"]
    text = f"{header}\n{row.replace('14/11/2023 10:13:20.25 PM', '7/7/2017 3:30')}\n"
    assert "--clock working-day" in convert_text(text, expected_exit_code=2)[1]


def test_labels_option_maps_labels_to_classes(convert_text):
    assert convert_text(ZEEK_CONN_LOG, "--labels=kit")[0][0]["label"] == "c2"
    assert (
        "label" not in convert_text(format_table(BASE_RECORD | {"label": "Background"}), "--labels=kit")[0][0]
    )


@pytest.mark.parametrize("file", PUBLISHED_CLASS_COUNTS)
def test_public_file_has_published_class_counts(data_directory, file):
    expected_counts, expected_missing = PUBLISHED_CLASS_COUNTS[file]
    class_counts = Counter()
    for label, count in Counter(
        read_valid_flows(data_directory / file)[0].get_column("label").tolist()
    ).items():
        class_counts[map_label_to_class(label)] += count
    assert (
        {name: class_counts[name] for name in expected_counts},
        find_missing_fields(InputSource(data_directory / file)),
    ) == (expected_counts, expected_missing)


@pytest.mark.parametrize("file", PUBLIC_FILE_ROW_COUNTS)
def test_every_row_of_public_file_is_read_or_skipped(data_directory, file):
    flows, rejections = read_valid_flows(data_directory / file)
    assert len(flows) and len(flows) + rejections.skipped.total() == PUBLIC_FILE_ROW_COUNTS[file]


def test_cicflowmeter_header_styles_give_the_same_stat_names(data_directory):
    files = [*data_directory.glob("formats/cic*"), data_directory / "cicids2017/mlcve_sample_12k.csv.gz"]
    names = {frozenset(read_valid_flows(file)[0].extra) for file in files}
    assert (len(files), len(names)) == (4, 1)
    assert names.pop() < set(
        read_valid_flows(data_directory / "cicids2017/improved/Heartbleed_11.csv.gz")[0].extra
    )


def test_rows_with_shifted_columns_are_rejected(data_directory):
    assert "under the wrong headers" in invoke_cli_error(
        "convert", data_directory / "edge_iiotset/MITM_attack.csv.gz"
    )
