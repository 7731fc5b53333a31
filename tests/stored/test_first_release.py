"""The files of 0.1.0 open completely. Never regenerate format-1.zip: change the code to read it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from edgeward.config.settings import LimitSettings, Settings
from edgeward.gateway.startup import open_stopped_gateway
from support.archives import extract_archive, read_database
from support.commands import invoke_cli, invoke_cli_json
from support.migrations import assert_snapshot_retained

SETTINGS = Settings(limits=LimitSettings(devices=64, pairs=256))


@pytest.fixture
def archive_directory(tmp_path: Path) -> Path:
    return extract_archive("format-1.zip", tmp_path)


def test_state_opens_with_snapshot_journal_and_outbox(archive_directory, caplog):
    caplog.set_level("WARNING", "edgeward")
    with open_stopped_gateway(SETTINGS, archive_directory / "state") as durable:
        pipeline = durable.pipeline
        assert (durable.database.corruption_error, caplog.text) == ("", "")
        assert (pipeline.scored_flow_count, len(list(durable.database.read_outbox()))) == (1510, 3)
        open_ids = {incident.id for incident in pipeline.open_incidents}
        assert {"3b14c34a10c2eec6", "5f722e7ec8ec5437"} <= open_ids
        reasons = [rule.reason for rule in pipeline._alert_builder.mutes.rules]
        assert reasons == ["in the snapshot", "in the journal"]
        assert durable.decoder.deduplicator.last_seq == {"sender": 7}


def test_every_snapshot_value_is_restored_and_added_keys_get_defaults(archive_directory):
    database_path = archive_directory / "state/state.db"
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("DELETE FROM journal")
    stored_values = read_database(database_path)["snapshot"]
    with open_stopped_gateway(SETTINGS, database_path.parent) as durable:
        durable.commit_pending(snapshot=True)
    actual = read_database(database_path)["snapshot"]
    assert_snapshot_retained(exclude_graph_component(actual), exclude_graph_component(stored_values))
    assert actual["windows.clock.ticked"] == 0.0


def exclude_graph_component(snapshot: dict) -> dict:
    """Return the sorted values outside the graph component, which belongs to the starter model of 0.1.0."""
    return {key: snapshot[key] for key in sorted(snapshot) if not key.startswith("graph-")}


def test_baseline_opens_with_every_profile_entry(archive_directory):
    (review,) = invoke_cli_json("review", "--baseline", archive_directory / "baseline.json")
    assert len(review["devices"]) == 6
    assert sum(len(device["habits"]) for device in review["devices"]) == 47


def test_run_exports_bundle_with_accuracy_of_stored_bundle(archive_directory, simulated_flows_file):
    stored_path, exported_path = archive_directory / "bundle.zip", archive_directory / "exported.zip"
    invoke_cli("export", archive_directory / "run", "--target", "onnx", "--out", exported_path)
    (expected,), (actual,) = (
        invoke_cli_json("eval", path, simulated_flows_file) for path in (stored_path, exported_path)
    )
    assert actual["flows"] == expected["flows"] > 0
    assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=1e-3)
