"""Run a real broker, subscriber and gateway, each as a process on loopback."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.commands import EDGEWARD_COMMAND, require_tool, wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def reserve_unreachable_broker():
    """Yield the URL of a loopback port that is bound but not listening, and so refuses connections."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        yield f"mqtt://127.0.0.1:{placeholder.getsockname()[1]}"


class LoggedProcess:
    """A restartable process whose output is appended to the file `log`. Leaving its context kills it."""

    def __init__(self, command, log):
        self.command, self.log = list(map(str, command)), log

    def start_process(self):
        with self.log.open("ab") as log_file:
            self.process = subprocess.Popen(self.command, stdout=log_file, stderr=log_file)

    def stop_process(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def kill_process(self):
        self.process.kill()
        self.process.wait()

    def wait_for_log(self, text, count=1):
        """Wait until the log contains `text` at least `count` times."""
        wait_until(lambda: self.log.read_text().count(text) >= count)

    def __enter__(self):
        self.start_process()
        return self

    def __exit__(self, *_):
        self.kill_process()


class Mosquitto(LoggedProcess):
    """A broker on a free port, with Mosquitto's defaults apart from the configuration lines `settings`."""

    def __init__(self, directory, settings="allow_anonymous true"):
        self.directory, self.port = directory, find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        config_path = directory / f"mosquitto-{self.port}.conf"
        config_path.write_text(f"listener {self.port} 127.0.0.1\n{settings}\n")
        super().__init__([require_tool("mosquitto"), "-c", config_path], config_path.with_suffix(".log"))

    def start_process(self):
        super().start_process()
        wait_until(self._is_listening)

    def publish_message(self, topic, payload):
        """Publish the bytes `payload` at QoS 1 with `mosquitto_pub`."""
        command = [require_tool("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(self.port), "-q", "1"]
        command += ["-t", topic, "-s" if payload else "-n"]
        subprocess.run(command, input=payload, check=True, timeout=30)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class SubscriberProcess(LoggedProcess):
    """`mosquitto_sub` on the status, stats and alert topics of `site`."""

    def __init__(self, broker, site="default"):
        self.prefix = f"edgeward/{site}/"
        command = [require_tool("mosquitto_sub"), "-h", "127.0.0.1", "-p", broker.port, "-q", 1, "-v"]
        for subtopic in ("status", "stats", "alerts/#"):
            command += ["-t", self.prefix + subtopic]
        command += ["-c", "-i", f"subscriber-{site}"]  # a persistent session survives a broker restart
        super().__init__(command, broker.directory / f"subscriber-{site}.log")

    def read_messages(self, subtopic):
        """Return the topic and payload of each message received under the site's `subtopic`."""
        complete_lines = self.log.read_text().split("\n")[:-1]
        return [line.split(" ", 1) for line in complete_lines if line.startswith(self.prefix + subtopic)]

    def read_alerts(self):
        return [json.loads(payload) for _, payload in self.read_messages("alerts")]

    def read_stats(self):
        return [json.loads(payload) for _, payload in self.read_messages("stats")]

    def wait_for_status(self, status):
        """Wait until the latest status is `status`."""
        wait_until(lambda: [payload for _, payload in self.read_messages("status")][-1:] == [status])

    def wait_for_stats(self, condition=lambda _: True, **expected):
        """Wait for and return a stats message that has the `expected` values and satisfies `condition`."""

        def find_matches():
            return [
                stats for stats in self.read_stats() if expected.items() <= stats.items() and condition(stats)
            ]

        return wait_until(find_matches)[0]


class GatewayProcess(LoggedProcess):
    """`edgeward run`, with its web page on a free port. A second gateway on one broker needs a `name`."""

    def __init__(self, broker, *flags, name=""):
        self.state_directory = broker.directory / f"state{name}"
        command = [*EDGEWARD_COMMAND, "run", "--broker", broker.url, "--state-dir", self.state_directory]
        super().__init__([*command, "--page", 0, *flags], broker.directory / f"gateway{name}.log")

    def read_memory_megabytes(self, field="VmHWM"):
        """Return a `field` of /proc/PID/status: VmHWM is the peak resident memory, and VmRSS the current."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6)
