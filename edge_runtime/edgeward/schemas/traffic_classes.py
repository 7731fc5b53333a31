"""The traffic classes, and the mapping from data sets' labels to them."""

import re
from typing import Literal

LabelStyle = Literal["kit", "original"]  # Edgeward's classes, or one class for each of a data set's labels

BENIGN = "benign"
ANOMALY = "anomaly"  # reported by the anomaly detector, not by a model
NEW_DEVICE, SILENT_DEVICE = "new-device", "silent-device"
ADDRESS_CONFLICT, SILENT_SENSOR = "address-conflict", "silent-sensor"
FORGED_SOURCE = "forged-source"

_BENIGN_LABELS = re.compile(r"benign(-?traffic)?|normal|legitimate|good-ssh|0|0-0|false")
_UNKNOWN_LABELS = re.compile(r"|background|unknown|outlier|no-?label|needmanuallabel|cic")
_LABEL_PATTERNS_BY_CLASS = {  # the first match applies
    BENIGN: r".*-attempted",  # in the corrected CIC sets, an attack's flows that had no malicious payload
    "scan": r".*(scan|reconnaissance|fingerprinting).*|recon(-.*)?",
    "dos": r"(.*-)?((d|dr|webd|malaria)?dos|(syn)?flood|slowite|slowloris)(-.*)?",
    "brute-force": r".*(brute-?force|patator|password).*|bad-ssh",
    "c2": r"(malicious-)?(c-c|c2|botnet|bot|beacon|beaconing)(-.*)?",
    "exfiltration": r"exfiltration|theft",
    "exploit": r"exploits?|heartbleed|shellcode|uploading|.*(injection|xss)",
    "malware": r"filedownload|ransomware|worms?|backdoors?|okiru(-attack)?",
    "mitm": r"(bad-)?mitm",
    "infiltration": r"infilteration",  # as CIC-IDS2018 spells it
    "attack": r"malicious|external-attack-to-device|1|1-0|true",
}


def map_label_to_class(label: str | None, style: LabelStyle = "kit") -> str | None:
    """Return the class of a data set's `label`, as a slug that is valid in an MQTT topic.

    Return None if `label` means that the flow is unlabelled.
    """
    slug = re.sub(r"[\W_]+", "-", (label or "").casefold()).strip("-")[:64]
    if _UNKNOWN_LABELS.fullmatch(slug):
        return None
    if _BENIGN_LABELS.fullmatch(slug):
        return BENIGN
    if style == "kit":
        return next(
            (name for name, pattern in _LABEL_PATTERNS_BY_CLASS.items() if re.fullmatch(pattern, slug)), slug
        )
    return slug
