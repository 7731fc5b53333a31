"""Measure the anomaly detector's CPU time per flow and its table size, on simulated sites."""

import time
from collections.abc import Iterator

import numpy as np

from edgeward.config.settings import Settings
from edgeward.detection.baseline.site_baseline import SiteBaseline
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import WindowSettings
from edgeward.simulator.simulation import simulate_traffic

SITE_SIZES = ((12, 86_400), (500, 1800), (2000, 600))  # (device count, duration in seconds)
ROUND_COUNT = 5


def benchmark_anomaly_detection() -> Iterator[dict[str, object]]:
    """Yield one row for each site. The first half of its traffic is the learning period."""
    for device_count, duration_seconds in SITE_SIZES:
        flows = simulate_traffic(98, device_count=device_count, duration_seconds=duration_seconds)
        settings = Settings(learning_days=duration_seconds / 2 / 86_400)
        batches = list(FeaturePipeline(settings, WindowSettings()).replay_recording([flows]))
        round_seconds = []
        for _ in range(ROUND_COUNT):
            baseline = SiteBaseline(settings)
            start_time = time.process_time()
            for batch in batches:
                baseline(batch, np.zeros(len(batch.flows), np.uint8))
            round_seconds.append(time.process_time() - start_time)
        table_bytes = sum(array.nbytes for table in baseline.tables for array in (*table.slots, table.rows))
        yield {
            "devices": device_count,
            "flows": len(flows),
            "CPU microseconds a flow": round(float(np.median(round_seconds)) / len(flows) * 1e6, 2),
            "tables, MB": round(table_bytes / 1e6, 1),
        }
