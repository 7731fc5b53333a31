"""Creates the outputs that the settings enable, and registers them with a dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from edgeward.config.listen_address import DISABLED_VALUES
from edgeward.config.settings import Settings
from edgeward.gateway.outputs.alert_file import RotatingAlertFile
from edgeward.gateway.outputs.background_writer import STANDARD_OUTPUT, BackgroundWriter, open_standard_stream
from edgeward.gateway.outputs.dispatcher import OutputDispatcher
from edgeward.gateway.outputs.formats import ALERT_FORMATS, AlertConverter
from edgeward.gateway.outputs.home_assistant import HomeAssistantDiscovery
from edgeward.schemas.alert import Alert
from edgeward.schemas.limits import LimitCounter
from edgeward.schemas.severity import SEVERITIES
from edgeward.schemas.topics import SiteTopics


@contextmanager
def open_outputs(settings: Settings, as_json: bool = False) -> Iterator[OutputDispatcher]:
    """Yield a dispatcher with every output that `settings` enables, and close them all on exit.

    Each alert is also written as one line to standard output, as JSON if `as_json`.
    """
    dispatcher, output_settings, file_writers = OutputDispatcher(settings), settings.outputs, []
    write_alert = partial(_write_alert, dispatcher.limit_counter)
    with ExitStack() as stack:
        stdout_writer = stack.enter_context(closing(open_standard_stream(STANDARD_OUTPUT)))
        encode_alert = msgspec.json.encode if as_json else lambda alert: alert.format_line_with_id().encode()
        dispatcher.alert_listeners.append(partial(write_alert, stdout_writer, encode_alert))
        for format_name, converter in ALERT_FORMATS.items():
            if getattr(output_settings, f"{format_name}_topic"):
                topic = SiteTopics(settings.site).get_alert_format_topic(format_name)
                dispatcher.alert_encoders.append(partial(_encode_message, topic, converter))
            if path := getattr(output_settings, f"{format_name}_log"):
                alert_file = RotatingAlertFile(Path(path), round(output_settings.log_megabytes * 1e6))
                file_writers.append(
                    stack.enter_context(closing(BackgroundWriter(path, alert_file.append_lines)))
                )
                dispatcher.alert_listeners.append(
                    partial(write_alert, file_writers[-1], partial(_encode_line, converter))
                )
        if output_settings.home_assistant:
            discovery = HomeAssistantDiscovery(settings.site, output_settings.home_assistant_prefix)
            dispatcher.subscriptions.append(discovery.birth_topic)
            dispatcher.loop_listeners.append(discovery.handle_loop_iteration)
        if settings.page.listen.lower() not in DISABLED_VALUES:
            # Imported here so that a gateway without the page does not load the HTTP modules.
            from edgeward.gateway.web.app import WebApp

            stack.enter_context(closing(WebApp(settings, dispatcher, file_writers)))
        yield dispatcher


def _encode_message(topic: str, converter: AlertConverter, alert: Alert) -> tuple[str, bytes]:
    return topic, _encode_line(converter, alert)


def _encode_line(converter: AlertConverter, alert: Alert) -> bytes:
    return msgspec.json.encode(converter(alert))


def _write_alert(
    limit_counter: LimitCounter,
    writer: BackgroundWriter,
    encode_alert: Callable[[Alert], bytes],
    alert: Alert,
) -> None:
    if writer.write_line(encode_alert(alert), priority=SEVERITIES.index(alert.severity)):
        limit_counter.record_overflow("output_lines")
