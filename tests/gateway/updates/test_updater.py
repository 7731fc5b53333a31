"""Test rollback and failed installations, without a broker."""

from contextlib import closing, suppress
from pathlib import Path

import pytest

from edgeward.base.errors import InputError
from edgeward.config.settings import Settings
from edgeward.fleet.dispatch import create_install_action
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.gateway.updates.bundle_registry import MAX_CRASH_COUNT, BundleRegistry
from edgeward.gateway.updates.installation import CHUNK_TIMEOUT_SECONDS, BundleInstallation
from edgeward.gateway.updates.self_test import BundleSelfTest
from edgeward.gateway.updates.updater import BundleUpdater
from edgeward.inference.backends.tensorrt.job import BUILD_TIMEOUT_SECONDS
from edgeward.inference.bundle import Bundle
from edgeward.schemas.orders import CHUNK_BYTES
from support import loads
from support.bundles import create_modified_bundle

STARTER_VERSION = Bundle.read_file().version


@pytest.fixture
def updater(tmp_path):
    (tmp_path / "bundles").mkdir()
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        yield BundleUpdater(durable, BundleRegistry(tmp_path, None))


def install_modified_bundle(updater, path, **changes):
    """Install a variant of the starter bundle, and return its version."""
    bundle = create_modified_bundle(path, **changes)
    updater.install_bundle(bundle, Path(bundle.origin))
    return bundle.version


def test_bundle_that_raises_on_live_traffic_is_rolled_back(updater, tmp_path):
    good_version = install_modified_bundle(updater, tmp_path / "good.zip")
    install_modified_bundle(updater, tmp_path / "bad.zip")
    updater.durable.pipeline._model.backend = None
    updater.push_flows(loads.make_scan(0), "a")
    assert updater.durable.pipeline.model_info["version"] == good_version
    assert BundleRegistry(tmp_path, None).open_bundle().version == good_version


def test_bundle_that_needs_missing_field_is_rolled_back(updater, tmp_path):
    install_modified_bundle(updater, tmp_path / "needs_ttl.zip", required_field="stats.ttl")
    updater.push_flows(loads.make_scan(0), "a")
    assert updater.durable.pipeline.model_info["version"] == STARTER_VERSION


def test_bundle_is_rolled_back_after_crashes_but_not_after_restarts(updater, tmp_path):
    version = install_modified_bundle(updater, tmp_path / "new.zip")
    for _ in range(2 * MAX_CRASH_COUNT):
        with (registry := BundleRegistry(tmp_path, None)).track_crashes():
            assert registry.open_bundle().version == version
    for _ in range(MAX_CRASH_COUNT):
        with suppress(MemoryError), (registry := BundleRegistry(tmp_path, None)).track_crashes():
            raise MemoryError
    assert registry.open_bundle().version == STARTER_VERSION


def test_newly_configured_bundle_overrides_deployed_bundle(updater, tmp_path):
    install_modified_bundle(updater, tmp_path / "deployed.zip")
    configured_bundle = create_modified_bundle(tmp_path / "configured.zip")
    with (registry := BundleRegistry(tmp_path, configured_bundle.origin)).track_crashes():
        assert registry.open_bundle().version == configured_bundle.version


def test_partial_transfer_times_out_and_leaves_no_file(updater, tmp_path):
    installation = BundleInstallation("id", create_install_action(bytes(3 * CHUNK_BYTES)), updater, now=0)
    installation.receive_chunk("0", bytes(CHUNK_BYTES), now=1)
    installation.advance_state(CHUNK_TIMEOUT_SECONDS)
    with pytest.raises(InputError, match="timed out while receiving, with 65,536 of 196,608 bytes"):
        installation.advance_state(CHUNK_TIMEOUT_SECONDS + 2)
    installation.close()
    assert list((tmp_path / "bundles").iterdir()) == []


def test_self_test_timeout_allows_for_engine_build(updater, tmp_path, monkeypatch):
    slow_interpreter = tmp_path / "slow"
    slow_interpreter.write_text("#!/bin/sh\nexec sleep 600\n")
    slow_interpreter.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(slow_interpreter))
    with closing(BundleInstallation("id", create_install_action(b"bundle"), updater, now=0)) as installation:
        installation.receive_chunk("0", b"bundle", now=0)
        installation.advance_state(BUILD_TIMEOUT_SECONDS + 600)
        with pytest.raises(InputError, match="timed out while testing"):
            installation.advance_state(2 * BUILD_TIMEOUT_SECONDS)


def test_self_test_reports_exit_code_when_there_is_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with closing(BundleSelfTest(tmp_path / "bundle.zip", "cpu")) as self_test:
        self_test.process.wait()
        assert self_test.read_error() == "it exited with 1"
