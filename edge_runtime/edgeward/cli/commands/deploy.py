"""`edgeward deploy`: installs, shadow-runs or rolls back a bundle on running gateways."""

import sys
from pathlib import Path
from typing import Any

import click

from edgeward.base.console import print_note
from edgeward.base.errors import EdgewardError, sanitize_text
from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward.config.settings import load_settings
from edgeward.fleet.dispatch import create_install_action, dispatch_order
from edgeward.gateway.updates.keys import OrderSigner, get_default_key_path
from edgeward.schemas.orders import MAX_SHADOW_SECONDS, OrderAction, OrderResult, RollbackAction


@click.command("deploy")
@click.argument("bundle_path", metavar="BUNDLE", type=options.PATH, required=False)
@click.option("--site", "sites", multiple=True, metavar="NAME", help="A site to update. Repeatable.")
@click.option("--all", "all_sites", is_flag=True, help="Update every site that has a status on the broker.")
@click.option(
    "--key", type=options.PATH, metavar="KEY", help="The private signing key.  [default: as for `keygen`]"
)
@click.option(
    "--shadow",
    type=click.FloatRange(0, MAX_SHADOW_SECONDS, min_open=True),
    metavar="SECONDS",
    help="Run BUNDLE alongside the active bundle for this long, and report how their alerts differ.",
)
@click.option("--rollback", is_flag=True, help="Reactivate the previous bundle.")
@options.config
@options.broker
@options.as_json
def deploy_bundle(
    bundle_path: Path | None,
    sites: tuple[str, ...],
    all_sites: bool,
    key: Path | None,
    shadow: float | None,
    rollback: bool,
    config: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Sign BUNDLE and send it to running gateways. Each tests it, then activates it without losing flows."""
    if rollback == (bundle_path is not None) or (rollback and shadow):
        raise click.UsageError("Give either a BUNDLE or --rollback.")
    if all_sites and sites:
        raise click.UsageError("Give either --site or --all.")
    settings = load_settings(config, **flags)
    site_names = [load_settings(config, site=site, **flags).site for site in sites] or [settings.site]
    action: OrderAction = RollbackAction()
    content = b""
    if bundle_path is not None:
        from edgeward.inference.bundle import Bundle  # slow to import, and a rollback does not need it

        Bundle.read_file(bundle_path)  # validates it before anything is sent
        content = bundle_path.read_bytes()
        action = create_install_action(content, shadow or 0)
    signer = OrderSigner(key or get_default_key_path())
    on_progress = _print_progress if bundle_path else None
    results = dispatch_order(
        action, None if all_sites else site_names, settings, signer, content, on_progress
    )
    if not results:
        raise EdgewardError(f"no gateway has published its status on {settings.broker}")
    rows = [
        {"site": site, "state": result.state, "message": " ".join(result.lines), "detail": result.detail}
        for site, result in results.items()
    ]
    lines = [
        sanitize_text(f"{site}: {result.state}: {line}")
        for site, result in results.items()
        for line in result.lines
    ]
    print_result({"sites": rows}, lines, as_json)
    sys.exit(int(any(result.state != "done" for result in results.values())))


def _print_progress(site: str, result: OrderResult) -> None:
    if not result.is_final:
        print_note(sanitize_text(f"{site}: {' '.join(result.lines) or result.state}..."))
