"""Lets HTTP threads query the pipeline, which only the gateway's main thread may access.

A request queues a function. The main loop calls it between two steps, so it sees a consistent state and needs
no lock. A token bucket limits queries to a fixed fraction of the loop's time, however many clients there are.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from edgeward.detection.pipeline import Pipeline

TIME_BUDGET_RATIO = 0.02  # the share of the loop's time that queries may use
BURST_SECONDS = 0.1  # the most budget that can accumulate, so that a click gets an immediate response
QUERY_TIMEOUT_SECONDS = 8.0
MAX_PENDING_QUERIES = 64

PipelineQuery = Callable[[Pipeline], object]


class PipelineQueryQueue:
    """A bounded queue of queries. When it is full, the oldest query is dropped and times out."""

    def __init__(self) -> None:
        self._pending_queries: deque[tuple[PipelineQuery, Future[bytes], float]] = deque(
            maxlen=MAX_PENDING_QUERIES
        )
        self._budget_seconds, self._last_refill_time = BURST_SECONDS, 0.0

    def execute_query(self, query: PipelineQuery) -> bytes:
        """Queue `query` from any thread, wait for the main loop to run it, and return its result as JSON.

        Raise the exception that `query` raised, or futures.TimeoutError.
        """
        future: Future[bytes] = Future()
        self._pending_queries.append((query, future, time.monotonic() + QUERY_TIMEOUT_SECONDS))
        return future.result(QUERY_TIMEOUT_SECONDS)

    def run_pending_queries(self, pipeline: Pipeline, idle_seconds: float) -> None:
        """Run queries on the main thread while the budget lasts. `idle_seconds` is its total idle time."""
        if not self._pending_queries:
            return
        # CPU time plus idle time, not wall time: on a busy machine the thread gets only part of the latter.
        loop_time = time.thread_time() + idle_seconds
        refill_seconds = TIME_BUDGET_RATIO * (loop_time - self._last_refill_time)
        self._budget_seconds = min(self._budget_seconds + refill_seconds, BURST_SECONDS)
        self._last_refill_time = loop_time
        while self._pending_queries and self._budget_seconds > 0:
            query, future, deadline = self._pending_queries.popleft()
            if time.monotonic() < deadline:
                start_time = time.thread_time()
                try:
                    future.set_result(msgspec.json.encode(query(pipeline)))
                except Exception as error:
                    future.set_exception(error)
                self._budget_seconds -= time.thread_time() - start_time
