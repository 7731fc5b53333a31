"""`edgeward bench`: times a bundle's inference on each backend."""

import click

from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward.inference.benchmark import benchmark_backends
from edgeward.inference.bundle import Bundle


@click.command("bench")
@click.argument("bundle", required=False)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 600),
    default=1.0,
    show_default=True,
    help="How long to time each backend at each window size.",
)
@options.as_json
def time_backends(bundle: str | None, seconds: float, as_json: bool) -> None:
    """Time the inference step of BUNDLE with each backend on this device. The default is the starter."""
    result = benchmark_backends(Bundle.read_file(bundle), seconds)
    lines = [
        f"{result.model}, on synthetic windows with the proportions of real ones",
        "backend   precision  flows      flows/s  median ms   p99 ms  peak MB",
        *(
            f"{timing.backend:<9} {timing.precision:<9} {step.flows:>6,} "
            f"{step.flows_per_second:>12,} {step.median_ms:>10.3f} {step.p99_ms:>8.3f} {timing.memory_mb:>8,}"
            for timing in result.backends
            for step in timing.steps
        ),
        *(f"{name} was not measured: {reason}" for name, reason in result.unavailable.items()),
    ]
    print_result(result, lines, as_json)
