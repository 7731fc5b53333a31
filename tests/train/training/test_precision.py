"""Every value of `optimiser.precision` either trains or is refused before anything is written."""

import pytest
import torch

from edgeward.base.errors import InputError
from edgeward_train.models.registry import MODELS
from edgeward_train.training.precision import select_precision, use_supported_kernels
from edgeward_train.training.workflow import train_model
from support.heads import add_packet_heads
from support.training import make_mixed_flows, make_train_config


def mock_gpu(monkeypatch, *, supports_bfloat16):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supports_bfloat16)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model", MODELS)
def test_model_trains_in_mixed_precision(model, precision, tmp_path):
    config = make_train_config(optimiser={"epochs": 1, "precision": precision})
    assert train_model([add_packet_heads(make_mixed_flows(200))], model, config, tmp_path).record.finished


def test_auto_selects_float32_on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert select_precision("auto") == "32-true"


@pytest.mark.parametrize(("supports_bfloat16", "expected"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_auto_selects_supported_16_bit_type_on_gpu(monkeypatch, supports_bfloat16, expected):
    mock_gpu(monkeypatch, supports_bfloat16=supports_bfloat16)
    assert select_precision("auto") == expected


def test_unsupported_bfloat16_is_refused_before_run_directory_is_created(monkeypatch, tmp_path):
    mock_gpu(monkeypatch, supports_bfloat16=False)
    with pytest.raises(InputError, match="does not support bfloat16"):
        train_model(
            [make_mixed_flows()],
            "aglcnet",
            make_train_config(optimiser={"precision": "bf16-mixed"}),
            tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_kernel_selection_preserves_random_state_and_restores_onednn():
    random_state, was_enabled = torch.get_rng_state(), torch.backends.mkldnn.enabled
    with use_supported_kernels("bf16-mixed"):
        assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mkldnn.enabled == was_enabled
