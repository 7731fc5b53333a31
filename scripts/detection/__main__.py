"""Measures the table in docs/detection.md, and prints it as Markdown."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import click
from scipy import stats

from detection import captures, experiments
from detection.experiments import ExperimentResult, LearnedDevice
from detection.reference_detectors import IsolationForestDetector, NewPeerDetector
from edgeward.inference.bundle import Bundle

STARTER, MODEL_AND_BASELINE = "starter", "model and baseline"  # values of the table's `detector` column


def format_rate(results: list[ExperimentResult]) -> str:
    """Return the incidents per device-day, with the exact 95% confidence interval of a Poisson rate."""
    count, days = sum(result.count for result in results), sum(result.device_days for result in results)
    low, high = stats.gamma.ppf(0.025, count) if count else 0, stats.gamma.ppf(0.975, count + 1)
    return f"{count} in {days:.1f} days: {count / days:.2f} ({low / days:.2f} to {high / days:.2f})"


def format_proportion(results: list[ExperimentResult]) -> str:
    """Return how many `results` have a non-zero count, with the exact 95% confidence interval."""
    count = sum(bool(result.count) for result in results)
    low, high = stats.binomtest(count, len(results)).proportion_ci()
    return f"{count} of {len(results)} ({low:.0%} to {high:.0%})"


def select_severe_counts(results: list[ExperimentResult]) -> list[ExperimentResult]:
    """Return `results` with only their severe incidents counted."""
    return [result._replace(count=result.severe_count, detail="") for result in results]


def print_result_row(
    title: str,
    detector_name: str,
    format_cell: Callable[[list[ExperimentResult]], str],
    results: Iterable[ExperimentResult],
    *,
    show_details: bool,
) -> list[ExperimentResult]:
    """Print a row with cells for the tuning, held-out and all `results`, and return them as a list."""
    results = list(results)
    tuning = [result for result in results if result.is_tuning]
    held_out = [result for result in results if not result.is_tuning]
    cells = [format_cell(subset) if subset else "" for subset in (tuning, held_out, results)]
    print(f"| {title} | {detector_name} | {' | '.join(cells)} |", flush=True)
    for result in results:
        if show_details and result.detail:
            click.echo(f"  {result.detail}", err=True)
    return results


def print_starter_rows(bundle: Bundle, load: Callable, print_row: Callable) -> None:
    """Print the rows that measure the model alone."""
    benign = [*load(captures.BENIGN_WEEKS), *load(captures.BENIGN_DAYS), *load(captures.HONEYPOTS)]
    results = experiments.measure_false_incidents(bundle, benign)
    print_row("benign devices: false incidents", STARTER, format_rate, results)

    results = experiments.measure_false_incidents(bundle, load(captures.HARD_BENIGN_CASES))
    results = print_row("hard benign cases: any incident", STARTER, format_proportion, results)
    print_row("the same: `high` or `critical`", STARTER, format_proportion, select_severe_counts(results))

    results = experiments.measure_detection_delay(bundle, load(captures.OVERT_ATTACKS))
    print_row("attacks named within 10 s", STARTER, format_proportion, results)


def print_baseline_rows(bundle: Bundle, load: Callable, print_row: Callable) -> None:
    """Print the rows that need a learned baseline, with the reference detectors' rows for comparison."""
    attacks = [*load(captures.OVERT_ATTACKS), *load(captures.SUBTLE_ATTACKS)]
    c2_captures = [capture.select_class("c2") for capture in load(captures.INFECTED_DEVICES)]
    iterate_cases = partial(experiments.iterate_spliced_cases, attacks=attacks, c2_captures=c2_captures)

    def print_false_incident_row(title: str, devices: list[LearnedDevice]) -> list[ExperimentResult]:
        results = experiments.measure_false_incidents_after_learning(devices)
        return print_row(title, MODEL_AND_BASELINE, format_rate, results)

    def print_detection_rows(title: str, devices: list[LearnedDevice]) -> None:
        results = (
            experiments.measure_detection(device, case)
            for device in devices
            for case in iterate_cases(device)
        )
        severe_results = select_severe_counts(
            print_row(title, MODEL_AND_BASELINE, format_proportion, results)
        )
        print_row("the same, as `medium` or graver", MODEL_AND_BASELINE, format_proportion, severe_results)

    devices = [LearnedDevice(capture, bundle, 48) for capture in load(captures.BENIGN_WEEKS)]
    reference_detectors = {
        detector_class.name: [detector_class(device.learning_flows) for device in devices]
        for detector_class in (IsolationForestDetector, NewPeerDetector)
    }

    title = "benign weeks after 48 h: false incidents"
    severe_results = select_severe_counts(print_false_incident_row(title, devices))
    for name, detectors in reference_detectors.items():
        results = map(experiments.measure_reference_false_incidents, devices, detectors, strict=False)
        print_row(title, name, format_rate, results)
    print_row("the same: `high` or `critical`", MODEL_AND_BASELINE, format_rate, severe_results)

    title = "spliced attacks caught"
    print_detection_rows(title, devices)
    for name, detectors in reference_detectors.items():
        results = (
            experiments.measure_reference_detection(detector, case)
            for device, detector in zip(devices, detectors, strict=True)
            for case in iterate_cases(device)
        )
        print_row(title, name, format_proportion, results)

    without_dns = [LearnedDevice(device.capture, bundle, 48, dns_names=False) for device in devices]
    print_false_incident_row("benign weeks, no DNS names: false incidents", without_dns)
    print_detection_rows("spliced attacks caught, no DNS names", without_dns)

    long_captures = [capture for capture in load(captures.BENIGN_DAYS) if capture.duration_days > 1]
    briefly_learned = [LearnedDevice(capture, bundle, 12) for capture in long_captures]
    print_false_incident_row("`benign_iotensemble` after 12 h: false incidents", briefly_learned)

    results = (
        result
        for device in devices
        for result in experiments.measure_infection_during_learning(device, c2_captures)
    )
    print_row("infected while learning: still caught", MODEL_AND_BASELINE, format_proportion, results)


@click.command()
@click.argument(
    "data_directory",
    metavar="DATA",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    envvar="EDGEWARD_DATA",
)
@click.option("--bundle", "bundle_path", help="The model.  [default: the packaged starter]")
@click.option("--tuning-only", is_flag=True, help="Do not read the held-out captures.")
@click.option("--starter-only", is_flag=True, help="Skip the experiments that need a baseline.")
@click.option("--details", is_flag=True, help="List each false incident and each attack, on standard error.")
def main(
    data_directory: Path, bundle_path: str | None, tuning_only: bool, starter_only: bool, details: bool
) -> None:
    """Measure false incidents and detected attacks on the public captures in DATA, with default settings."""
    bundle = Bundle.read_file(bundle_path)
    load = cache(partial(captures.load_captures, data_directory, tuning_only=tuning_only))
    print_row = partial(print_result_row, show_details=details)
    print("| test | detector | tuned on | held out | all |\n|---|---|---|---|---|")
    print_starter_rows(bundle, load, print_row)
    if not starter_only:
        print_baseline_rows(bundle, load, print_row)


if __name__ == "__main__":
    main()
