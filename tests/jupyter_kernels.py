"""A real Jupyter kernel and a real `python -i`, behind one small interface."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).parents[1]


def python_of(environment):
    python = ROOT / ".venv/kernels" / environment / "bin/python"
    if not python.exists():
        pytest.skip(f"`make kernels` has not made {environment}")
    return str(python)


class Cell(NamedTuple):
    text: str  # What it printed
    error: str  # Its traceback, as shown
    html: list[str]


class Kernel:
    def __init__(self, python=sys.executable):
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(
            argv=[python, "-W", "ignore", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, answers=()):
        "Run a cell, giving `answers` to its prompts. It is interrupted when it prints 'press stop'."
        text, error, html, answers = [], [], [], iter(answers)

        def receive(message):
            content = message["content"]
            text.append(content.get("text", ""))
            error.extend(content.get("traceback", []))
            html.extend(filter(None, [content.get("data", {}).get("text/html")]))
            if "press stop" in text[-1]:
                self.manager.interrupt_kernel()

        self.client.execute_interactive(
            code,
            timeout=120,
            output_hook=receive,
            stop_on_error=False,
            stdin_hook=lambda _: self.client.input(next(answers)),
        )
        return Cell("".join(text), "\n".join(error), html)

    def check(self, code):
        "Run a cell that must not fail."
        cell = self.run(code)
        assert not cell.error, cell.error
        return cell.text

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def run_interactively(python, lines):
    "Type `lines` into `python -i`."
    return subprocess.run([python, "-i"], input="\n\n".join([*lines, ""]), capture_output=True, text=True, timeout=60)
