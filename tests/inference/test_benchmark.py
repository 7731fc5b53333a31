"""Tests `edgeward bench`."""

from support.commands import invoke_cli_json


def test_bench_measures_each_available_backend():
    (result,) = invoke_cli_json("bench", "--seconds", 0)
    measured_names = {measurement["backend"] for measurement in result["backends"]}
    assert measured_names | set(result["unavailable"]) == {"cpu", "onnx", "trt"}
    for measurement in result["backends"]:
        assert [timing["flows"] for timing in measurement["steps"]] == [64, 512, 4096]
        assert measurement["memory_mb"] > 20
