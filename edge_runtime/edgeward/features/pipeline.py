"""The stages of the detection pipeline that need no model. Training uses them too."""

from collections.abc import Iterable, Iterator

from edgeward.config.settings import Settings
from edgeward.features.extractor import FeatureBatch, FeatureExtractor
from edgeward.features.windows import BATCH_FLOW_COUNT, WindowAssembler, WindowSettings
from edgeward.records.flow_batch import FlowBatch


class FeaturePipeline:
    """Divides flows into windows, and computes the features of each closed window."""

    def __init__(
        self, settings: Settings, window: WindowSettings, max_batch_flows: int = BATCH_FLOW_COUNT
    ) -> None:
        self.window_assembler = WindowAssembler(window, max_batch_flows)
        self.extractor = FeatureExtractor(settings.home_networks, settings.limits)

    def extract_batches(self, *, flush: bool = False) -> Iterator[FeatureBatch]:
        """Yield the closed windows with their features. `flush` closes the open window too."""
        return map(self.extractor.extract_features, self.window_assembler.pop_windows(flush=flush))

    def replay_recording(self, recording: Iterable[FlowBatch]) -> Iterator[FeatureBatch]:
        """Yield every window of `recording`, whose flows are in time order, with its features."""
        for flows in recording:
            self.window_assembler.add_flows(flows, "recording")
            yield from self.extract_batches()
        yield from self.extract_batches(flush=True)
