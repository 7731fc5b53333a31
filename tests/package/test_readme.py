"""Runs the README's commands in order, as a new user would, and checks the documentation's links."""

import re
import shlex
from contextlib import ExitStack

from support.commands import EDGEWARD_COMMAND, invoke_cli
from support.environments import REPOSITORY_ROOT
from support.mqtt import LoggedProcess

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def test_readme_commands_succeed(broker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGEWARD_BROKER", broker.url)
    monkeypatch.setenv("EDGEWARD_STATE_DIR", str(tmp_path / "state"))
    ready_messages = {"run": "connected to", "watch": "online"}
    outputs, processes = {}, {}
    with ExitStack() as stack:
        for line in re.findall(r"^edgeward (.*)$", PAGES[0].read_text(), re.MULTILINE):
            name, *arguments = shlex.split(line.removesuffix("&"))
            if line.endswith("&"):
                processes[name] = stack.enter_context(
                    LoggedProcess([*EDGEWARD_COMMAND, name, *arguments], tmp_path / name)
                )
                processes[name].wait_for_log(ready_messages[name])
            else:
                outputs[name] = invoke_cli(name, *arguments).stdout
        first_alert = outputs["detect"].splitlines()[0]
        processes["watch"].wait_for_log(first_alert.partition(" new ")[2].strip())
    assert "attack F1" in outputs["eval"]
    assert (tmp_path / "kit/install.sh").exists()


def test_documentation_links_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {file}#{anchor}"
