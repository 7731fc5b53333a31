"""Test what a state directory gives back after a crash, a planned stop or corruption."""

import random
import sqlite3
from contextlib import closing, contextmanager

import msgspec
import pytest

from edgeward.config.settings import LimitSettings, Settings
from edgeward.detection.pipeline import Pipeline
from edgeward.gateway.outputs.dispatcher import OutputDispatcher
from edgeward.gateway.persistence.database import StateDatabase
from edgeward.gateway.persistence.durable_pipeline import DurablePipeline
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.gateway.state_directory import DATABASE_FILE_NAME
from edgeward.inference.bundle import Bundle
from support import loads
from support.state_directories import open_populated_state

SQLITE_PAGE_BYTES = 4096


@contextmanager
def run_until_crash(directory, bundle):
    """Yield a pipeline that commits on exit, but writes no snapshot and ends no incident."""
    with closing(StateDatabase(directory)) as database:
        durable = DurablePipeline(Pipeline(bundle, Settings()), database, OutputDispatcher(Settings()))
        yield durable
        durable.commit_pending()


def disable_detection(bundle):
    """Return `bundle` with a calibration that classifies every flow as benign."""
    spec = msgspec.structs.replace(bundle.spec, calibration=(0.0, -9.0))
    return Bundle(msgspec.structs.replace(bundle.manifest, model=spec), bundle.files, "disabled")


@pytest.mark.parametrize("first_model_detects", [True, False])
def test_alert_is_enqueued_once_whether_found_live_or_on_replay(tmp_path, first_model_detects):
    starter = Bundle.read_file()
    with run_until_crash(tmp_path, starter if first_model_detects else disable_detection(starter)) as durable:
        assert bool(durable.push_flows(loads.make_scan(0), "a")) == first_model_detects
    for _ in range(2):
        with run_until_crash(tmp_path, starter):
            pass
    expected = Pipeline(starter, Settings()).push_flows(loads.make_scan(0), "a")
    with closing(StateDatabase(tmp_path)) as database:
        alerts = [msgspec.json.decode(message.payload) for message in database.read_outbox()]
    assert [(alert["id"], alert["seq"]) for alert in alerts] == [(alert.id, alert.seq) for alert in expected]
    assert alerts[0]["state"] == "new"


def test_attack_reopens_immediately_at_same_severity_after_planned_stop(tmp_path):
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        old_alert = durable.push_flows(loads.make_scan(0, count=1000), "a")[-1]
        durable.prepare_shutdown()
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        (new_alert,) = durable.push_flows(loads.make_scan(60, 0.1, count=3), "a") + durable.advance_time(2)
    assert (new_alert.state, new_alert.device, new_alert.flows) == ("new", old_alert.device, 3)
    assert new_alert.severity == old_alert.severity == "high"


def test_silent_sensor_incident_stays_open_after_planned_stop(tmp_path):
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        durable.push_flows(loads.make_scan(0, seconds=100, count=10), "a")
        (silence_alert,) = durable.advance_time(1000)
        durable.prepare_shutdown()
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        assert durable.pipeline.silent_sensors == ["a"]
        (end_alert,) = durable.push_flows(loads.make_scan(1200, count=1), "a")
    assert (end_alert.id, end_alert.state) == (silence_alert.id, "end")


def test_flipped_bit_loses_only_its_snapshot_part(tmp_path, caplog):
    database_path = tmp_path / DATABASE_FILE_NAME
    with open_populated_state(Settings(), tmp_path) as durable:
        incident_ids = {incident.id for incident in durable.pipeline.open_incidents}
        messages = list(durable.database.read_outbox())
    with closing(sqlite3.connect(database_path)) as connection, connection:
        row_id, content = connection.execute(
            "SELECT rowid, content FROM snapshot WHERE path LIKE 'context.%' ORDER BY length(content) DESC"
        ).fetchone()
        flipped = content[:-1] + bytes([content[-1] ^ 1])
        connection.execute("UPDATE snapshot SET content = ? WHERE rowid = ?", [flipped, row_id])
    corrupt_content = database_path.read_bytes()
    for _ in range(2):
        with open_stopped_gateway(Settings(), tmp_path) as durable:
            durable.commit_pending()
            assert {incident.id for incident in durable.pipeline.open_incidents} == incident_ids
            assert list(durable.database.read_outbox()) == messages != []
    assert caplog.text.count("is damaged") == 1
    assert (tmp_path / f"{DATABASE_FILE_NAME}.damaged-1").read_bytes() == corrupt_content


def test_database_is_usable_after_random_corruption(tmp_path):
    settings, rng = Settings(limits=LimitSettings(devices=64, pairs=64)), random.Random(0)
    with open_populated_state(settings, tmp_path):
        pass
    valid_content = (tmp_path / DATABASE_FILE_NAME).read_bytes()
    for case_index in range(30):
        directory, content = tmp_path / str(case_index), bytearray(valid_content)
        page_index = rng.randrange(len(content) // SQLITE_PAGE_BYTES)
        offset = page_index * SQLITE_PAGE_BYTES + rng.choice([0, 3, 8, 100, 3900, 4000])
        content[offset : offset + 40] = rng.randbytes(40)
        directory.mkdir()
        (directory / DATABASE_FILE_NAME).write_bytes(content[:offset] if case_index % 6 == 0 else content)
        with open_stopped_gateway(settings, directory) as durable:
            durable.push_flows(loads.make_scan(60), "a")
            durable.prepare_shutdown()
            durable.commit_pending(snapshot=True)  # repairs corruption that only the first write detected
            scored_flow_count = durable.pipeline.scored_flow_count
            assert not durable.disk_error
        with open_stopped_gateway(settings, directory) as durable:
            assert durable.pipeline.scored_flow_count == scored_flow_count >= 200
