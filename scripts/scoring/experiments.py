"""The experiments of docs/models.md: the files, configuration and model of each row."""

from typing import Any, NamedTuple

MODEL_NAMES = ("edge-sage", "aglcnet", "dimk-gcn", "mhpn")


class ExperimentRow(NamedTuple):
    """One model with one configuration."""

    title: str
    model_name: str
    config_name: str  # a path under configs/, without .yaml
    overrides: dict[str, Any] = {}  # noqa: RUF012


class Experiment(NamedTuple):
    """One data set, and the rows that are measured on it."""

    file_patterns: tuple[str, ...]  # under the data directory, with =LABEL if the files have no labels
    rows: list[ExperimentRow]  # LightGBM is trained with the first row


def _make_model_rows(config_name: str) -> list[ExperimentRow]:
    """Return a row for each model. `{}` in `config_name` is replaced by the model's name."""
    return [ExperimentRow(model, model, config_name.format(model)) for model in MODEL_NAMES]


_CIC_CONFIG, _CAPTURES_CONFIG = "paper/edge-sage-cicids2017", "data/captures"
_E_GRAPHSAGE_OVERRIDES = {"endpoint_graph.nodes": "ones", "edge_sage.layers": 2}

EXPERIMENTS = {
    "unsw": Experiment(("unsw_nb15/raw_contiguous_10k.csv.gz",), _make_model_rows("field/{}")),
    "westermo": Experiment(("westermo/output_*.csv.gz",), _make_model_rows("data/westermo")),
    "cic": Experiment(
        tuple(f"cicids2017/improved/{name}_*.csv.gz" for name in ("BENIGN", "DoS", "DDoS", "Portscan")),
        [
            *_make_model_rows(_CIC_CONFIG),
            ExperimentRow("E-GraphSAGE (no addresses)", "edge-sage", _CIC_CONFIG, _E_GRAPHSAGE_OVERRIDES),
        ],
    ),
    "ton": Experiment(("ton_iot/train_test_network.parquet",), _make_model_rows("data/ton-iot")),
    "partition": Experiment(("unsw_nb15/partition_82332.csv.gz",), _make_model_rows("data/unsw-partition")),
    "captures": Experiment(
        (
            "iot23/pcap/*Hue-Bridge.pcap=benign",
            "cicids2017/pcap/monday_*.pcap=benign",
            "benign_iot_sentinel/*/Setup-A-1-STA.pcap=benign",
            "iot23/pcap/*34-1.irc.pcap=mirai-c2",
            "mqttset/bruteforce-train.pcapng=mqtt-brute-force",
            "mqttset/slowite-train.pcap=slowite",
            "cic_ddos2019/*WebDDoS.pcap=web-ddos",
            "stopddos/amp.UDP.isakmp.pcap=reflection",
            "stopddos/amp.dns.RRSIG.fragmented.pcap=reflection",
            "lab_attacks/nmap_scan.pcapng=scan",
            "lab_attacks/sqlmap.pcapng=sqlmap",
            "lab_attacks/http_dos.pcapng=http-dos",
            "lab_attacks/ssh_bruteforce.pcap=ssh-brute-force",
            "lab_attacks/ftp_bruteforce.pcap=ftp-brute-force",
        ),
        [
            ExperimentRow("mhpn", "mhpn", _CAPTURES_CONFIG),
            *(
                ExperimentRow(f"mhpn, {modality} only", "mhpn", _CAPTURES_CONFIG, {"mhpn.reads": modality})
                for modality in ("bytes", "statistics")
            ),
            *_make_model_rows(_CAPTURES_CONFIG)[:-1],
        ],
    ),
}
