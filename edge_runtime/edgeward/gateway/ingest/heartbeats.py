"""Schedule the pipeline input that carries heartbeats and the time for which the gateway was connected."""

from edgeward.schemas.topics import HEARTBEAT_INTERVAL_SECONDS

MIN_INTERVAL_SECONDS = 1.0  # heartbeats share an input, so that many sensors do not fill the journal
MAX_STEP_SECONDS = 10.0  # a longer loop iteration is a stall, in which no sensor could be received


class HeartbeatScheduler:
    """Accumulates connected time between inputs. Each `now` is a monotonic time in seconds."""

    def __init__(self, now: float, silence_timeout_seconds: float) -> None:
        self._max_interval_seconds = min(HEARTBEAT_INTERVAL_SECONDS, silence_timeout_seconds / 10)
        self._polled_at, self._connected_seconds = now, 0.0

    def poll_connected_seconds(self, now: float, connected: bool, has_heartbeats: bool) -> float | None:
        """Return the connected time since the last input if the next one is due, and otherwise None."""
        if connected:
            self._connected_seconds += min(now - self._polled_at, MAX_STEP_SECONDS)
        self._polled_at, seconds = now, self._connected_seconds
        if seconds < self._max_interval_seconds and not (has_heartbeats and seconds >= MIN_INTERVAL_SECONDS):
            return None
        self._connected_seconds = 0.0
        return seconds
