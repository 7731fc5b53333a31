from pathlib import Path

import pytest

from edgeward.base.errors import InputError
from edgeward.config.loader import load_config
from edgeward.config.settings import Settings, load_settings
from edgeward_train.config import TrainConfig

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@pytest.fixture
def write_config(tmp_path):
    def write_file(text, encoding="utf-8"):
        (tmp_path / "site.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "site.yaml"

    return write_file


def test_flags_override_environment_and_environment_overrides_file(write_config, monkeypatch):
    monkeypatch.setenv("EDGEWARD_SITE", "from-env")
    monkeypatch.setenv("EDGEWARD_BROKER", "mqtt://env")
    monkeypatch.setenv("EDGEWARD_LIMITS__PAIRS", "128")
    path = write_config("site: file\nbroker: mqtt://file\nlimits:\n  devices: 64\n  pairs: 64\n")
    settings = load_settings(path, site="flag", broker=None)
    assert (settings.site, settings.broker) == ("flag", "mqtt://env")
    assert (settings.limits.devices, settings.limits.pairs) == (64, 128)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_parsed_by_setting_type(write_config, encoding):
    text = "site: 007\nsensor: no\ntick_seconds: 1e0\nhome_networks: 10.0.0.0/8\nmqtt:\n  version: 5\nlimits:"
    text = text.replace("\n", "\r\n")
    settings = load_settings(write_config(text, encoding))
    assert (settings.site, settings.sensor, settings.tick_seconds) == ("007", "no", 1)
    assert (settings.home_networks, settings.mqtt.version) == (("10.0.0.0/8",), "5")


def test_tilde_in_path_expands_to_home_directory(write_config, monkeypatch):
    monkeypatch.setenv("HOME", "/home/pi")
    settings = load_settings(
        write_config("mqtt:\n  ca_file: ~/ca.pem\ntrusted_keys: [~/a.pub]"), bundle="~/b.zip"
    )
    paths = (settings.mqtt.ca_file, *settings.trusted_keys, settings.bundle)
    assert paths == ("/home/pi/ca.pem", "/home/pi/a.pub", "/home/pi/b.zip")


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("site: a\nbrokr: x\n", "line 2: unknown setting 'brokr'. Did you mean broker?"),
        ("limits:\n\n  device: 1\n", "line 3: unknown setting 'limits.device'"),
        ("site: a\nsite: b\n", "line 2: site is set twice"),
        ("device_names:\n  10.0.0.1: a\n  10.0.0.1: b\n", "'10.0.0.1' is set twice"),
        ("site: a/b\n", "line 1: site: 'a/b' cannot be part of a topic"),
        ("limits:\n  devices: many\n", "line 2: limits.devices cannot be 'many'"),
        ("home_networks: [10.0.0.0/33]\n", "'10.0.0.0/33' is not a network"),
        ("broker: http://host\n", "is not a broker"),
        ("limits: 5\n", "line 1: expected lines of the form"),
        ("limits:\n\tdevices: 64\n", "has a tab"),
        ("broker:\xa0localhost\nsite: a\n", "has a no-break space"),
        ("home_networks: &a [*a]\n", "nested more deeply"),
    ],
)
def test_invalid_setting_error_names_line_and_cause(write_config, text, expected_error):
    with pytest.raises(InputError) as error:
        load_settings(write_config(text))
    assert expected_error in str(error.value)


def test_password_in_broker_url_is_rejected_and_not_echoed():
    with pytest.raises(InputError) as error:
        load_settings(broker="mqtt://user:hunter2@localhost")
    assert "hunter2" not in str(error.value)


def test_example_configs_equal_defaults():
    assert load_config(Settings, CONFIG_DIRECTORY / "gateway.yaml") == Settings()
    assert load_config(TrainConfig, CONFIG_DIRECTORY / "train.yaml") == TrainConfig()
