"""Runs the examples of a page of the manual on a tiny model, in the current folder."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.support.commands import forked_server, run_command
from tests.support.dry_runs import dry_run
from tests.support.models import SMOL


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_python(page, model):
    """Returns the names that the examples have set."""
    exec("\n".join(blocks(page, "python")).replace(SMOL, str(model)), names := {})
    return names


def run_shell(page, model):
    """Returns what the commands have printed. Each server is asked for a completion."""
    text, printed = "".join(blocks(page, "sh")).replace("\\\n", "").replace(f"MODEL={SMOL}\n", ""), ""
    with ExitStack() as servers:
        for line in text.replace("$MODEL", SMOL).replace(SMOL, str(model)).splitlines():
            program, *words = shlex.split(line, comments=True)
            if dry_run([program, *words]):
                continue
            if program == "trtllm-serve":
                server = servers.enter_context(forked_server(Path("log").resolve(), *words, "--port=0"))
                assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1
                printed += Path("log").read_text()
            elif program == "curl":
                words = [each.replace("localhost:8000", server.url) for each in words]
                printed += subprocess.check_output(["curl", "--fail", "--noproxy", "*", *words], text=True)
            else:
                printed += run_command(program, *words)
    return printed
