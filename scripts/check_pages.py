"""Do what a reader does: install from the built site, and run the code of each user page away from the checkout."""

import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urljoin

import nbformat
from bs4 import BeautifulSoup
from nbclient import NotebookClient

SITE = Path(sys.argv[1]).resolve()
# A tutorial makes all that it uses. The other pages speak of "any Learner", so they are given one.
TUTORIALS, OTHERS = sorted(SITE.glob("tutorials/*.html")), [SITE / "index.html", SITE / "out_of_memory.html"]
OTHERS += sorted(SITE.glob("reference/*.html"))
A_LEARNER = "from fastai.test_utils import synth_learner\nlearn = synth_learner()\ndel synth_learner"


def read(page: Path) -> BeautifulSoup:
    return BeautifulSoup(page.read_text(), "html.parser")


def install(environment: Path) -> None:
    "Make an environment with a kernel, and run the site's install line in it."
    venv.create(environment, with_pip=True)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=SITE)
    with http.server.ThreadingHTTPServer(("localhost", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wheel = urljoin(
            f"http://localhost:{server.server_port}/", read(SITE / "index.html").select_one("#wheel")["href"]
        )
        subprocess.run([environment / "bin/pip", "install", "-q", "--no-compile", wheel, "ipykernel"], check=True)
        server.shutdown()
    (kernel := environment / "kernels/reader").mkdir(parents=True)
    command = [str(environment / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "reader", "language": "python"}))
    os.environ["JUPYTER_PATH"] = str(environment)


def cells_of(page: Path) -> list[nbformat.NotebookNode]:
    "The page's code, apart from signatures and what needs a GPU. A cell may fail only if the page shows it failing."
    cells = []
    for block in read(page).select("main pre.python:not(.signature, .needs-gpu)"):
        cell = block.find_parent(class_="cell")
        tags = ["raises-exception"] if cell and cell.select(".cell-output-error") else []
        cells.append(nbformat.v4.new_code_cell(block.get_text(), metadata={"tags": tags}))
    return cells


def run(page: Path) -> int:
    cells = cells_of(page)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(A_LEARNER)] * (page in OTHERS) + cells)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, kernel_name="reader", timeout=900, resources={"metadata": {"path": folder}})
        client.execute() if cells else None
    print(f"{page.relative_to(SITE)}: {len(cells)} cells", flush=True)
    return len(cells)


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        install(Path(scratch))
        counts = dict(zip(pages := OTHERS + TUTORIALS, pool.map(run, pages), strict=True))
    assert TUTORIALS and all(counts[page] for page in TUTORIALS), "A tutorial shows no code."
