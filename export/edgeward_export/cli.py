"""The `edgeward export` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeward.base.errors import InputError
from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward_train.garbage_collection import reduce_gc_frequency

if TYPE_CHECKING:
    from edgeward.inference.bundle import ExportTarget, ModelVariant, Precision
    from edgeward_export.bundling import ExportReport


@click.command("export")
@click.argument("run", type=options.PATH)
@click.option(
    "--target",
    type=click.Choice(["onnx", "trt"]),
    required=True,
    help="onnx is for any CPU. trt adds a graph for TensorRT, and needs no GPU here.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="[default: for onnx int8 if it is safe and faster, for trt fp16 if it is safe; else fp32]",
)
@click.option("--out", required=True, type=options.PATH, metavar="BUNDLE", help="The zip file to write.")
@options.as_json
def run_export_command(
    run: Path, target: ExportTarget, precision: Precision | None, out: Path, as_json: bool
) -> None:
    """Make a bundle from the training run in the directory RUN, and check it against PyTorch."""
    if out.is_dir():
        raise InputError(
            f"{out}: is a directory. Give --out the name of a file, such as {out / 'model.zip'}."
        )
    reduce_gc_frequency()
    from edgeward.inference.backends.onnx import explain_missing_onnx_runtime

    if reason := explain_missing_onnx_runtime():
        raise InputError(f"export checks each bundle with ONNX Runtime, but {reason}")
    from edgeward_train.runs import TrainingRun  # these imports take seconds, and need the `export` extra

    training_run = TrainingRun.read_directory(run)
    from edgeward_export.bundling import build_bundle

    bundle, report = build_bundle(training_run, target, precision)
    bundle.write_file(out)
    variant = bundle.manifest.variant
    assert variant is not None
    result = {
        "bundle": str(out),
        "version": bundle.version,
        "target": target,
        "precision": variant.precision,
        "float_layers": variant.float_layers,
        "checked": report,
    }
    summary = f"wrote {out}: {bundle.spec.name} in {variant.precision} for {target}, version {bundle.version}"
    print_result(result, [summary, *_format_report(variant, report)], as_json)


def _format_report(variant: ModelVariant, report: ExportReport) -> Iterator[str]:
    """Yield a line for each check that the export made."""
    errors = ", ".join(f"{error:.1g} on {name}" for name, error in report.worst_error.items())
    cases = f"{report.real_flows:,} real flows and {len(report.hard_cases)} hard cases"
    yield f"in fp32 it matches PyTorch on {cases}; the worst error is {errors}"
    if variant.precision != "fp32":
        yield f"in {variant.precision}, {report.cost}"
    if report.passed_over:
        yield report.passed_over
    if variant.float_layers:
        yield f"these layers stay in float: {', '.join(variant.float_layers)}"
    if report.engine:
        yield "the trt graph's figures are from ONNX Runtime, with standard operators replacing the plugins"
        yield report.engine
