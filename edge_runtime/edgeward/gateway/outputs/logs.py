"""Configures the gateway's log for the systemd journal or for a plain stream."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from edgeward.base.errors import sanitize_text
from edgeward.gateway.outputs.background_writer import STANDARD_ERROR, BackgroundWriter, open_standard_stream

SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


class LogLineFormatter(logging.Formatter):
    """Prefixes each line of a record, and escapes control characters so that a message cannot forge a line.

    With `to_journal`, the prefix is the syslog priority, because the systemd journal adds the time itself.
    Otherwise it is the time and the level.
    """

    def __init__(self, to_journal: bool) -> None:
        super().__init__()
        self._to_journal = to_journal

    def format(self, record: logging.LogRecord) -> str:
        if self._to_journal:
            prefix = f"<{SYSLOG_PRIORITIES.get(record.levelname, 6)}>"
        else:
            prefix = f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {record.levelname} "
        traceback_lines = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        return "\n".join(
            prefix + sanitize_text(line, 2000) for line in [record.getMessage(), *traceback_lines]
        )


class _BackgroundLogHandler(logging.Handler):
    def __init__(self, writer: BackgroundWriter) -> None:
        super().__init__()
        self._writer, self.formatter = writer, LogLineFormatter(_is_stderr_journal())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._writer.write_line(self.format(record).encode())
        except Exception:
            self.handleError(record)


@contextmanager
def configure_logging() -> Iterator[None]:
    """Send the log and Python's warnings to standard error, without blocking if its reader stalls."""
    with closing(open_standard_stream(STANDARD_ERROR)) as writer:
        logging.root.addHandler(handler := _BackgroundLogHandler(writer))
        # Only Edgeward's loggers, because libraries are verbose at INFO.
        logging.getLogger("edgeward").setLevel(logging.INFO)
        logging.captureWarnings(True)
        try:
            yield
        finally:
            logging.captureWarnings(False)
            logging.root.removeHandler(handler)


def _is_stderr_journal() -> bool:
    """Return whether standard error is connected to the systemd journal.

    A child process inherits JOURNAL_STREAM even if its stream is redirected, so systemd's documentation says
    to compare the device and inode numbers.
    """
    with suppress(OSError):
        stderr_stat = os.fstat(STANDARD_ERROR)
        return os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}"
    return False
