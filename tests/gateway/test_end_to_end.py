"""Train a model on real traffic, export it, and run it in a gateway."""

import pytest

from support.commands import invoke_cli, invoke_cli_json
from support.parity import assert_gateway_matches_detect


@pytest.mark.parametrize("model", ["dimk-gcn", "aglcnet"])
def test_trained_model_exports_and_alerts_on_real_traffic(broker, data_directory, tmp_path, model):
    traffic_path = data_directory / "unsw_nb15/raw_contiguous_10k.csv.gz"
    run_directory, bundle_path = tmp_path / "run", tmp_path / "bundle.zip"
    (report,) = invoke_cli_json(
        "train", traffic_path, "--model", model, "--epochs", 20, "--out", run_directory
    )
    invoke_cli("export", run_directory, "--target", "onnx", "--precision", "fp32", "--out", bundle_path)

    (metrics,) = invoke_cli_json("eval", bundle_path, traffic_path, "--last", 0.3)
    assert metrics == report["test"]
    assert 2900 < metrics["flows"] <= 3000
    assert metrics["attack_f1"] > 0.7
    assert_gateway_matches_detect(broker, traffic_path, "--bundle", bundle_path)
