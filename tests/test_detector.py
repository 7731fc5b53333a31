"""Tests of the library API."""

import json

import msgspec
import numpy as np
import pytest

from edgeward import Detector, InputError
from support.commands import invoke_cli_json
from support.flows import BASE_RECORD


def test_read_and_push_match_detect_command(simulated_flows_file):
    expected = invoke_cli_json("detect", simulated_flows_file, "--site", "lab")
    detector = Detector(site="lab")
    pushed_alerts = (
        detector.push(map(json.loads, simulated_flows_file.read_text().splitlines())) + detector.finish()
    )
    for alerts in (pushed_alerts, list(Detector(site="lab").read(simulated_flows_file))):
        assert msgspec.json.decode(msgspec.json.encode(alerts)) == expected != []


def test_invalid_records_are_counted_and_valid_ones_scored():
    detector = Detector(limits={"devices": 64})
    numpy_record = {key: np.array([value])[0] for key, value in BASE_RECORD.items()}
    detector.push([BASE_RECORD, numpy_record, BASE_RECORD | {"src_ip": "nowhere"}, {}, None])
    detector.finish()
    assert (detector.flows_scored, sum(detector.rejected.values())) == (2, 3)


@pytest.mark.parametrize(
    "settings", [{"sight": "a"}, {"site": "a/b"}, {"limits": {"device": 64}}, {"limits": 5}]
)
def test_invalid_setting_raises_input_error(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Detector(**settings)


def test_invalid_file_raises_input_error(tmp_path):
    (tmp_path / "useless").write_text(json.dumps(BASE_RECORD | {"src_ip": "nowhere"}) + "\n")
    for name, message in [("useless", "no usable flows"), ("missing", "missing: No such file")]:
        with pytest.raises(InputError, match=message):
            list(Detector().read(tmp_path / name))
    for setting in ("config", "baseline", "bundle"):
        with pytest.raises(InputError, match="missing"):
            Detector(**{setting: tmp_path / "missing"})


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), 1.7e9])
def test_tick_rejects_invalid_duration(seconds):
    with pytest.raises(InputError, match="seconds that have passed"):
        Detector().tick(seconds)
