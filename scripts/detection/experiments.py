"""The experiments of the detection table. Each gives one ExperimentResult per capture or splice."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

from detection import splicing
from detection.captures import Capture
from detection.reference_detectors import ReferenceDetector, count_incidents
from edgeward.base.addresses import format_ip
from edgeward.config.settings import Settings
from edgeward.detection.baseline.serialization import SerializedBaseline
from edgeward.detection.incidents.alert_builder import AlertBuilder
from edgeward.detection.learning import learn_baseline
from edgeward.detection.pipeline import Pipeline
from edgeward.inference.bundle import Bundle
from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.alert import Alert

HOUR_SECONDS = 3600
MAX_DELAY_SECONDS = 10


class ExperimentResult(NamedTuple):
    """The outcome for one capture or splice."""

    is_tuning: bool
    count: int  # of false incidents, or 1 for a detected attack
    device_days: float  # the benign traffic in which false incidents were counted; 0 for an attack
    detail: str
    severe_count: int = 0  # false incidents of at least `high`, or 1 for a detection of at least `medium`


class SplicedCase(NamedTuple):
    """A device's traffic with one attack spliced into it."""

    is_tuning: bool
    description: str
    flows: FlowBatch

    @property
    def attack_mask(self) -> np.ndarray:
        return self.flows.get_column("label") == splicing.SPLICED_LABEL


class LearnedDevice:
    """A benign device's traffic, with a baseline learned from its first `learning_hours`."""

    def __init__(
        self, capture: Capture, bundle: Bundle, learning_hours: float, *, dns_names: bool = True
    ) -> None:
        flows = capture.flows if dns_names else FlowBatch(capture.flows.rows)
        self.capture, self.bundle = capture, bundle
        self.learning_end_time = flows.rows["ts"].min() + learning_hours * HOUR_SECONDS
        self.learning_flows = flows[flows.end_times < self.learning_end_time]
        self.test_flows = flows[flows.end_times >= self.learning_end_time]
        self.test_days = capture.duration_days - learning_hours / 24
        self.baseline = learn_baseline(Pipeline(bundle, Settings()), [self.learning_flows])


def collect_alerts(
    bundle: Bundle, flows: FlowBatch, baseline: SerializedBaseline | None = None, state: str = "end"
) -> list[Alert]:
    """Return the alerts for `flows` that have `state`, which is one per incident.

    Without a `baseline`, only the model detects: the learning period is longer than any capture.
    """
    pipeline = Pipeline(bundle, Settings(learning_days=365), baseline)
    alerts = [alert for result in pipeline.replay_recording([flows]) for alert in result.alerts]
    return [alert for alert in alerts + pipeline.finish_stream() if alert.state == state]


def measure_false_incidents(bundle: Bundle, captures: Iterable[Capture]) -> Iterator[ExperimentResult]:
    """Yield the incidents that the model alone raises on each benign capture."""
    for capture in captures:
        yield _summarize_false_incidents(
            capture, collect_alerts(bundle, capture.flows), capture.duration_days
        )


def measure_false_incidents_after_learning(devices: Iterable[LearnedDevice]) -> Iterator[ExperimentResult]:
    """Yield the incidents that the model and the baseline raise on each device's test flows."""
    for device in devices:
        alerts = collect_alerts(device.bundle, device.test_flows, device.baseline)
        yield _summarize_false_incidents(device.capture, alerts, device.test_days)


def measure_detection_delay(bundle: Bundle, attacks: Iterable[Capture]) -> Iterator[ExperimentResult]:
    """Yield, for each attack, whether an alert names its victim or attacker within MAX_DELAY_SECONDS."""
    for attack in attacks:
        attacker, victim, flows = splicing.find_attack_endpoints(attack.flows)
        # An alert does not record the site time at which it was raised, so read that from the call.
        with mock.patch.object(
            AlertBuilder, "build_new_alert", autospec=True, side_effect=AlertBuilder.build_new_alert
        ) as spy:
            alerts = collect_alerts(bundle, attack.flows, state="new")
        alert_times = {incident.id: site_time for (_, incident, site_time), _ in spy.call_args_list}
        matches = [
            alert
            for alert in alerts
            if alert.target == format_ip(victim) or (attacker and alert.source == format_ip(attacker))
        ]
        delays = [alert_times[alert.id] - flows.rows["ts"].min() for alert in matches]
        summary = ", ".join(
            f"{alert.class_} after {delay:.1f} s" for alert, delay in zip(matches, delays, strict=True)
        )
        detail = f"{attack.name}: {summary or 'missed'}; {len(alerts) - len(matches)} other incidents"
        yield ExperimentResult(
            attack.is_tuning, any(delay <= MAX_DELAY_SECONDS for delay in delays), 0, detail
        )


def iterate_spliced_cases(
    device: LearnedDevice, attacks: list[Capture], c2_captures: list[Capture]
) -> Iterator[SplicedCase]:
    """Yield each variant of each attack, spliced into the device's test flows at a seeded random time."""
    rng = np.random.default_rng(0)
    variants_by_capture = [
        *((capture, splicing.iterate_attack_variants(capture.flows)) for capture in attacks),
        *(
            (capture, splicing.iterate_c2_variants(capture.flows, device.learning_flows))
            for capture in c2_captures
        ),
    ]
    for capture, variants in variants_by_capture:
        for variant in variants:
            yield _build_case(device, capture, variant, delay_hours=rng.uniform(6, 72))


def measure_detection(device: LearnedDevice, case: SplicedCase) -> ExperimentResult:
    """Return whether an incident names the device and has one of the attack's flows among its samples."""
    attack_timestamps = set(case.flows.rows["ts"][case.attack_mask].tolist())
    address = format_ip(splicing.find_busiest_address(device.test_flows))
    matches = [
        alert
        for alert in collect_alerts(device.bundle, case.flows, device.baseline)
        if address in (alert.source, alert.target)
        and any(flow["ts"] in attack_timestamps for flow in alert.evidence["samples"])
    ]
    summary = ", ".join(f"{alert.severity} {alert.class_}" for alert in matches) or "missed"
    is_severe = any(alert.severity != "low" for alert in matches)
    return ExperimentResult(case.is_tuning, bool(matches), 0, f"{case.description}: {summary}", is_severe)


def measure_reference_false_incidents(device: LearnedDevice, detector: ReferenceDetector) -> ExperimentResult:
    """Return the incidents that `detector` raises on the device's test flows."""
    incident_count = count_incidents(device.test_flows, detector.flag_flows(device.test_flows))
    return ExperimentResult(device.capture.is_tuning, incident_count, device.test_days, "")


def measure_reference_detection(detector: ReferenceDetector, case: SplicedCase) -> ExperimentResult:
    """Return whether `detector` flags any flow of the attack."""
    return ExperimentResult(case.is_tuning, detector.flag_flows(case.flows)[case.attack_mask].any(), 0, "")


def measure_infection_during_learning(
    device: LearnedDevice, c2_captures: list[Capture]
) -> Iterator[ExperimentResult]:
    """Yield whether command and control that began 12 hours into 48 of learning is detected on resuming."""
    benign_flows = device.learning_flows
    for capture in c2_captures:
        for variant in splicing.iterate_c2_variants(capture.flows, benign_flows):
            infected = splicing.splice_attack(
                benign_flows, variant, device.learning_end_time - 36 * HOUR_SECONDS
            )
            remainder = benign_flows[benign_flows.end_times > infected.end_times.max()]
            flows = FlowBatch.concatenate_batches([infected, remainder, device.test_flows])
            infected_device = LearnedDevice(device.capture._replace(flows=flows), device.bundle, 48)
            yield measure_detection(infected_device, _build_case(device, capture, variant, delay_hours=6))


def _build_case(
    device: LearnedDevice, attack: Capture, variant: splicing.AttackVariant, delay_hours: float
) -> SplicedCase:
    """Return the device's test flows with `variant` spliced in `delay_hours` after the end of learning."""
    start_time = device.learning_end_time + delay_hours * HOUR_SECONDS
    return SplicedCase(
        device.capture.is_tuning and attack.is_tuning,
        f"{attack.name} in {device.capture.name}, {variant.description}",
        splicing.splice_attack(device.test_flows, variant, start_time),
    )


def _summarize_false_incidents(capture: Capture, alerts: list[Alert], device_days: float) -> ExperimentResult:
    severe_count = sum(alert.severity in ("high", "critical") for alert in alerts)
    alert_lines = "".join(f"\n    {alert.format_line()}" for alert in alerts)
    detail = capture.name + alert_lines if alerts else ""
    return ExperimentResult(capture.is_tuning, len(alerts), device_days, detail, severe_count)
