"""Writes lines on a background thread, so that a failing or blocked file cannot stall the gateway."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import itemgetter

log = logging.getLogger(__name__)

MAX_QUEUED_LINES = 1000  # a few kB each
MAX_LINES_PER_WRITE = 16
RETRY_INTERVAL_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 3.0
STALL_TIMEOUT_SECONDS = 30.0  # a write that blocks for longer is reported as an error
STANDARD_OUTPUT, STANDARD_ERROR = 1, 2  # file descriptors


class BackgroundWriter:
    """Passes queued lines to `write` on its own thread. `name` identifies the destination in errors.

    While `write` blocks or raises OSError, `MAX_QUEUED_LINES` lines are kept. The oldest line of the lowest
    priority is dropped first.
    """

    def __init__(self, name: str, write: Callable[[bytes], object]) -> None:
        self._name, self._write = name, write
        self._queue: deque[tuple[int, bytes]] = deque()  # (priority, line)
        self._queue_lock = threading.RLock()  # never held during a write
        self._wake_event, self._is_closing = threading.Event(), False
        self._error_message, self._dropped_count = "", 0
        self._write_started_at: float | None = None
        self._thread = threading.Thread(target=self._drain_queue, daemon=True)
        self._thread.start()

    def write_line(self, line: bytes, priority: int = 0) -> bool:
        """Queue `line`, adding a newline, and return whether a line was dropped. It never waits for I/O."""
        with self._queue_lock:
            self._queue.append((priority, line + b"\n"))
            if is_full := len(self._queue) > MAX_QUEUED_LINES:
                self._queue.remove(min(self._queue, key=itemgetter(0)))
                self._dropped_count += 1
        self._wake_event.set()
        return is_full

    def list_errors(self) -> list[str]:
        """Return a message for the health check if writes are failing or stalled, else an empty list."""
        started_at = self._write_started_at
        is_stalled = started_at is not None and time.monotonic() > started_at + STALL_TIMEOUT_SECONDS
        cause = self._error_message or ("it does not answer" if is_stalled else "")
        return [f"cannot write {self._name}: {cause}"] if cause else []

    def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_SECONDS` for the queued lines to be written."""
        self._is_closing = True
        self._wake_event.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _drain_queue(self) -> None:
        logged_drop_count = 0
        while self._queue or not self._is_closing:
            if not self._queue:
                self._wake_event.wait()
                self._wake_event.clear()
                continue
            with self._queue_lock:
                line_count = min(len(self._queue), MAX_LINES_PER_WRITE)
                lines = b"".join(self._queue.popleft()[1] for _ in range(line_count))
            self._write_with_retries(lines)
            if not self._queue and (drop_count := self._dropped_count) > logged_drop_count:
                log.error(
                    "%s: dropped %d lines while writes were blocked",
                    self._name,
                    drop_count - logged_drop_count,
                )
                logged_drop_count = drop_count

    def _write_with_retries(self, lines: bytes) -> None:
        """Write `lines`, retrying after each OSError until it succeeds or the writer is closing."""
        self._write_started_at = time.monotonic()
        while True:
            try:
                self._write(lines)
                break
            except OSError as error:
                if not self._error_message:
                    log.error("cannot write %s: %s. The newest lines are queued.", self._name, error)
                self._error_message = error.strerror or str(error)
                if self._is_closing:
                    return
                time.sleep(RETRY_INTERVAL_SECONDS)
        self._error_message, self._write_started_at = "", None


def open_standard_stream(descriptor: int) -> BackgroundWriter:
    """Return a writer for `descriptor`, which is `STANDARD_OUTPUT` or `STANDARD_ERROR`."""
    name = "standard output" if descriptor == STANDARD_OUTPUT else "standard error"
    return BackgroundWriter(name, partial(_write_unbuffered, descriptor))


def _write_unbuffered(descriptor: int, lines: bytes) -> None:
    """Write all of `lines`, bypassing Python's buffer, whose lock a blocked write would hold at exit."""
    while lines:
        lines = lines[os.write(descriptor, lines) :]
