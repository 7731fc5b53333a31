"""Routes HTTP requests to the static files, the JSON views, `/metrics` and `/health`."""

import logging
import time
from collections.abc import Sequence
from concurrent import futures
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

import msgspec

from edgeward.config.settings import Settings
from edgeward.gateway.outputs.background_writer import BackgroundWriter
from edgeward.gateway.outputs.dispatcher import LoopContext, OutputDispatcher
from edgeward.gateway.web.access import WebAccessPolicy
from edgeward.gateway.web.query_queue import PipelineQueryQueue
from edgeward.gateway.web.recent_activity import RecentActivity
from edgeward.gateway.web.server import BoundedHttpServer, HttpResponse
from edgeward.gateway.web.views import VIEWS
from edgeward.schemas.stats import Stats

log = logging.getLogger(__name__)

MAX_STATS_AGE_SECONDS = 30.0  # `/health` fails if the latest stats are older than this
JSON_CONTENT_TYPE = "application/json"
STATIC_CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class WebApp:
    """The gateway's web application, which registers itself as a listener of `dispatcher`.

    The server starts with the first stats report. If the port is in use, it retries at each report. Errors of
    `file_writers` appear in the health check.
    """

    def __init__(
        self, settings: Settings, dispatcher: OutputDispatcher, file_writers: Sequence[BackgroundWriter]
    ) -> None:
        self._site, self._access = settings.site, WebAccessPolicy(settings.page)
        self._query_queue = PipelineQueryQueue()
        self._activity = RecentActivity(file_writers)
        self._static_files = _find_static_files()
        self._server: BoundedHttpServer | None = None
        self._has_logged_listen_error = False
        dispatcher.alert_listeners.append(self._activity.record_alert)
        dispatcher.stats_listeners += [self._activity.record_stats, self._ensure_listening]
        dispatcher.loop_listeners.append(self._handle_loop_iteration)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _ensure_listening(self, _: Stats) -> None:
        if self._server:
            return
        try:
            self._server = BoundedHttpServer(self._access, self._route_request)
            log.info("the page is at %s", self._server.url)
        except OSError as error:
            if not self._has_logged_listen_error:
                log.warning(
                    "cannot serve the page or metrics: %s. Set another --page. Detection continues.", error
                )
            self._has_logged_listen_error = True

    def _handle_loop_iteration(self, context: LoopContext) -> None:
        self._activity.record_flows(context.batches)
        self._query_queue.run_pending_queries(context.pipeline, context.connection.idle_seconds)

    def _route_request(self, path: str, query: dict[str, str]) -> HttpResponse:
        """Return the response for `path`. This runs on the connection's thread."""
        if file := self._static_files.get(path):
            return HttpResponse(
                HTTPStatus.OK, file.read_bytes(), f"{STATIC_CONTENT_TYPES[file.suffix]}; charset=utf-8"
            )
        if path in ("/metrics", "/health") and (latest_stats := self._activity.latest_stats):
            reported_at, stats = latest_stats
            stats_age_seconds = time.monotonic() - reported_at
            if path == "/health":
                return self._build_health_response(stats_age_seconds)
            return self._build_metrics_response(stats, stats_age_seconds)
        if not (view := VIEWS.get(path.removeprefix("/api/"))):
            return HttpResponse(HTTPStatus.NOT_FOUND, b"There is no such page.\n")
        try:
            body = self._query_queue.execute_query(
                lambda pipeline: view(pipeline, self._activity, query.get("q", ""))
            )
        except futures.TimeoutError:
            return HttpResponse(HTTPStatus.SERVICE_UNAVAILABLE, b"The gateway is too busy to answer.\n")
        except ValueError:
            return HttpResponse(HTTPStatus.BAD_REQUEST, b"That is not an address or a network.\n")
        return HttpResponse(HTTPStatus.OK, body, JSON_CONTENT_TYPE)

    def _build_metrics_response(self, stats: Stats, stats_age_seconds: float) -> HttpResponse:
        # Imported on the first scrape, because prometheus_client adds about 0.9 MB of memory.
        from edgeward.gateway.outputs.metrics import CONTENT_TYPE, render_metrics

        return HttpResponse(HTTPStatus.OK, render_metrics(stats, self._site, stats_age_seconds), CONTENT_TYPE)

    def _build_health_response(self, stats_age_seconds: float) -> HttpResponse:
        errors = self._activity.list_health_errors()
        if stats_age_seconds > MAX_STATS_AGE_SECONDS:
            errors.append(f"stuck for {stats_age_seconds:.0f} s")
        body = msgspec.json.encode({"site": self._site, "healthy": not errors, "troubles": errors})
        return HttpResponse(
            HTTPStatus.SERVICE_UNAVAILABLE if errors else HTTPStatus.OK, body, JSON_CONTENT_TYPE
        )


def _find_static_files() -> dict[str, Path]:
    """Return every file that may be served, by URL path.

    pyvis is located but never imported, because only its copy of vis-network is needed.
    """
    static_directory = Path(__file__).with_name("static")
    files = {
        f"/{file.name}": file for file in static_directory.iterdir() if file.suffix in STATIC_CONTENT_TYPES
    }
    if (pyvis_spec := find_spec("pyvis")) and pyvis_spec.origin:
        for library_path in sorted(Path(pyvis_spec.origin).parent.glob("lib/vis-*/vis-network.min.js")):
            files["/vis-network.js"] = library_path
    return files | {"/": static_directory / "index.html"}
