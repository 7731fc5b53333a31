"""Test the location of the state directory, and exclusive access to it and to its site."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec

from edgeward.cli.gateway_client import send_command
from edgeward.config.settings import LimitSettings, Settings
from edgeward.gateway.site_lock import SiteLock
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.gateway.state_directory import DATABASE_FILE_NAME, get_state_directory
from edgeward.schemas.commands import ListMutesCommand
from support.commands import invoke_cli_error, wait_until
from support.mqtt import GatewayProcess, SubscriberProcess
from support.state_directories import open_populated_state


def test_default_state_directory_is_named_after_site(tmp_path, monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert get_state_directory(Settings(site="plant")) == tmp_path / "edgeward/plant"
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "systemd"))
    assert get_state_directory(Settings(site="plant")) == tmp_path / "systemd/plant"


def test_stopped_gateway_opens_with_its_last_settings(tmp_path, caplog):
    settings = Settings(site="plant", learning_days=1, limits=LimitSettings(devices=64, pairs=64))
    SiteLock(settings, tmp_path)
    with open_populated_state(settings, tmp_path):
        pass
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        assert durable.pipeline.settings == msgspec.structs.replace(settings, backend="cpu")
    assert "does not fit" not in caplog.text


def test_command_waits_for_lock_held_by_another_command(tmp_path):
    with ThreadPoolExecutor() as pool:
        with open_populated_state(Settings(), tmp_path):
            future = pool.submit(send_command, ListMutesCommand(), None, state_dir=str(tmp_path))
            wait_until(lambda: list(tmp_path.glob("commands/*.command")))
        assert future.result().lines == ["Nothing is muted."]
    assert not list(tmp_path.glob("commands/*"))


def test_newer_database_format_is_refused_and_unmodified(broker, tmp_path):
    database_path = tmp_path / DATABASE_FILE_NAME
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("PRAGMA user_version = 3")
    original_content = database_path.read_bytes()
    error = invoke_cli_error("run", "--broker", broker.url, "--state-dir", tmp_path)
    assert "format 3, and this Edgeward reads up to 2" in error
    assert database_path.read_bytes() == original_content


def test_second_gateway_on_same_site_or_directory_is_refused(broker):
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        with (
            GatewayProcess(broker, name="2") as same_site,
            GatewayProcess(broker, "--state-dir", gateway.state_directory, name="3") as same_directory,
        ):
            assert (same_site.process.wait(120), same_directory.process.wait(120)) == (2, 2)
        assert "another gateway is serving the site 'default'" in same_site.log.read_text()
        assert "another gateway is using it" in same_directory.log.read_text()
        assert [payload for _, payload in subscriber.read_messages("status")] == ["online"]
        assert gateway.stop_process() == 0
    flags = ("--broker", broker.url, "--state-dir", gateway.state_directory)
    assert "state of the site 'default'" in invoke_cli_error("run", *flags, "--site", "other")
