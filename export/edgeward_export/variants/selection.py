"""Selects a model's variant for a target, by measuring which layers must stay in float32."""

import time
import timeit
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import numpy as np
import onnx

from edgeward.base.errors import EdgewardError
from edgeward.features.graphs.packet_heads import NoGraph
from edgeward.features.windows import TYPICAL_BATCH_FLOW_COUNT
from edgeward.inference.backends.cpu.backend import REDUCED_DIRECTORY, CpuBackend
from edgeward.inference.bundle import TRT_MODEL_FILE, Bundle, ExportTarget, ModelVariant, Precision
from edgeward.inference.synthetic_inputs import generate_synthetic_batch
from edgeward_export.cpu.stages import build_stages
from edgeward_export.onnx_graph.standard_operators import expand_fused_operators
from edgeward_export.variants import quantization
from edgeward_export.variants.accuracy import (
    MAX_MACRO_F1_LOSS,
    MAX_RECALL_LOSS,
    AccuracyLoss,
    AccuracyValidator,
    ForwardFunction,
    LogitDeviation,
)
from edgeward_export.variants.synthetic_cases import generate_extreme_inputs
from edgeward_export.variants.tensorrt_graph import (
    build_tensorrt_graph,
    create_tensorrt_simulator,
    open_unoptimised_session,
)
from edgeward_train.data.samples import GraphSample

MAX_CHANGED_FRACTION = 0.002  # of the predictions, whatever the scores
# These three apply only when no precision is requested.
MAX_LOG_ODDS_SHIFT = 0.3  # a prediction may then change only if its probability was between 43% and 57%
MAX_INT8_TIME_RATIO = 0.9  # of float32's time: with a smaller gain, timing noise would decide
MIN_INT8_VALIDATION_FLOWS = 1000


class VariantCandidate(NamedTuple):
    """A variant, the files that it adds to a bundle, and a function that runs it."""

    variant: ModelVariant
    files: dict[str, bytes]
    forward: ForwardFunction


class VariantSelection(NamedTuple):
    """The selected variant, and its accuracy loss."""

    candidate: VariantCandidate
    loss: AccuracyLoss
    fallback_reason: str | None = None  # why a reduced precision was not selected


class VariantSelector:
    """Selects a variant of `traced`, whose float32 bundle is `bundle`, on the validation `batches`."""

    def __init__(
        self, bundle: Bundle, traced: onnx.ModelProto, batches: Sequence[GraphSample], target: ExportTarget
    ) -> None:
        self._bundle, self._traced, self._batches, self._target = bundle, traced, batches, target
        self._reference = CpuBackend(bundle)
        self._validator = AccuracyValidator(bundle.spec, batches, self._reference)
        real_inputs = [batch.inputs for batch in batches]
        extreme_inputs = [
            generate_extreme_inputs(inputs, bundle.spec.scaling.clip, seed)
            for seed, inputs in enumerate(real_inputs)
        ]
        self._input_sets = real_inputs, extreme_inputs
        self._layers = list(dict.fromkeys(node.input[1] for node in quantization.find_weighted_nodes(traced)))

    def select_for_precision(self, precision: Precision) -> VariantSelection:
        """Return a variant in `precision`. Raise EdgewardError if it loses too much accuracy."""
        candidate = self._search_layers(precision, self._is_accurate)
        if not (loss := self._validator.measure_loss(candidate.forward)).is_acceptable():
            raise EdgewardError(
                f"no bundle was written: in {precision}, {loss}. At most {MAX_MACRO_F1_LOSS:g} points of "
                f"macro-F1 and {MAX_RECALL_LOSS:g} of recall may be lost. Choose a higher --precision."
            )
        return VariantSelection(candidate, loss)

    def select_default(self) -> VariantSelection:
        """Return the fastest safe variant. A Jetson cannot be timed from here, so `trt` gets fp16 if safe."""
        precision: Precision = "fp16" if self._target == "trt" else "int8"
        if precision == "int8" and (exclusion_reason := self._get_int8_exclusion_reason()):
            reason = exclusion_reason
        elif not self._is_safe((candidate := self._search_layers(precision, self._is_safe)).forward):
            reason = "it moves this model's scores too far"
        elif precision == "int8" and not self._is_faster(candidate):
            condition = " once the sensitive layers stay in float" if candidate.variant.float_layers else ""
            reason = f"it is not clearly faster here{condition}"
        else:
            return VariantSelection(candidate, self._validator.measure_loss(candidate.forward))
        return self.select_for_precision("fp32")._replace(
            fallback_reason=f"{precision} was rejected: {reason}"
        )

    def _get_int8_exclusion_reason(self) -> str | None:
        """Return why no result on the validation windows could show that int8 is safe, or None."""
        if self._bundle.spec.isolated_flows or isinstance(self._bundle.spec.graph, NoGraph):
            return "with no graph, a flood's near-identical flows would all be rounded the same way"
        if sum(len(batch.labels) for batch in self._batches) < MIN_INT8_VALIDATION_FLOWS:
            return f"there are under {MIN_INT8_VALIDATION_FLOWS:,} validation flows to check it on"
        return None

    def _is_safe(self, forward: ForwardFunction) -> bool:
        shifts = (deviation.measure_shift(forward) for deviation in self._deviations)
        return all(shift <= MAX_LOG_ODDS_SHIFT for shift in shifts) and self._is_accurate(forward)

    def _is_accurate(self, forward: ForwardFunction) -> bool:
        loss = self._validator.measure_loss(forward)
        return loss.is_acceptable() and loss.verdicts_changed <= MAX_CHANGED_FRACTION * loss.flows

    def _search_layers(
        self, precision: Precision, is_acceptable: Callable[[ForwardFunction], bool]
    ) -> VariantCandidate:
        """Bisect for the most layers that can be in `precision`, least sensitive first, and at least one."""
        best = self._build_candidate(precision, self._layers)
        if precision == "fp32" or is_acceptable(best.forward):
            return best
        ranked_layers = self._rank_by_sensitivity(precision)
        best, low, high = self._build_candidate(precision, ranked_layers[:1]), 1, len(ranked_layers)
        while high - low > 1:
            layer_count = (low + high) // 2
            candidate = self._build_candidate(precision, ranked_layers[:layer_count])
            if is_acceptable(candidate.forward):
                best, low = candidate, layer_count
            else:
                high = layer_count
        return best

    def _rank_by_sensitivity(self, precision: Precision) -> list[str]:
        """Return the layers in ascending order of how far each alone in `precision` shifts the logits."""
        stride = max(1, len(self._batches) // 2)
        subset = [inputs for input_set in self._input_sets for inputs in input_set[-1::-stride]]
        deviation = LogitDeviation(subset, self._reference)
        return sorted(
            self._layers,
            key=lambda layer: deviation.measure_shift(self._build_candidate(precision, [layer]).forward),
        )

    def _is_faster(self, candidate: VariantCandidate) -> bool:
        """Compare CPU times, so that other load on the machine does not affect the result."""
        inputs = generate_synthetic_batch(self._bundle, TYPICAL_BATCH_FLOW_COUNT)
        reference_seconds, candidate_seconds = (
            min(timeit.repeat(partial(forward, inputs), timer=time.thread_time, repeat=20, number=1))
            for forward in (self._reference, candidate.forward)
        )
        return candidate_seconds < MAX_INT8_TIME_RATIO * reference_seconds

    def _build_candidate(self, precision: Precision, layers: Collection[str]) -> VariantCandidate:
        """Return the variant with `layers` in `precision`, and the other layers in float32."""
        model = self._traced
        if precision == "int8":
            model = quantization.convert_to_int8(model, layers, self._input_ranges)
        elif precision == "fp16" and self._target == "trt":
            model = quantization.convert_to_fp16(model, layers)
        elif precision == "fp16":
            model = quantization.convert_weights_to_fp16(model, layers)
        float_layers = tuple(layer for layer in self._layers if layer not in layers)
        variant = ModelVariant(target=self._target, precision=precision, float_layers=float_layers)
        if self._target == "trt":
            graph = build_tensorrt_graph(model)
            return VariantCandidate(
                variant, {TRT_MODEL_FILE: graph.SerializeToString()}, create_tensorrt_simulator(graph)
            )
        if precision == "fp32":
            return VariantCandidate(variant, {}, self._reference)
        stages, files = build_stages(model, REDUCED_DIRECTORY)
        variant = msgspec.structs.replace(variant, stages=stages)
        bundle = Bundle(
            msgspec.structs.replace(self._bundle.manifest, variant=variant), files, self._bundle.origin
        )
        return VariantCandidate(variant, files, CpuBackend(bundle, reduced=True))

    @cached_property
    def _deviations(self) -> list[LogitDeviation]:
        return [LogitDeviation(input_set, self._reference) for input_set in self._input_sets]

    @cached_property
    def _input_ranges(self) -> dict[str, float]:
        """The largest magnitude of each layer's input, at which int8 clips. Half the batches are held out."""
        model = expand_fused_operators(self._traced)
        names = list(dict.fromkeys(node.input[0] for node in quantization.find_weighted_nodes(model)))
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        session = open_unoptimised_session(model)
        maxima = [
            [abs(array).max(initial=0) for array in session.run(names, inputs)]
            for input_set in self._input_sets
            for inputs in input_set[::2]
        ]
        return dict(zip(names, np.max(maxima, axis=0).tolist(), strict=True))
