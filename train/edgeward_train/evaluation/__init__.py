"""Measures a trained network: predictions, calibration, LightGBM baselines and the report."""
