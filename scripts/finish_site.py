"""Put the wheel into a built site, keep its search to the user's pages, and make no page wait for another server."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import move

USER_PAGES = "index.", "out_of_memory.", "tutorials/", "guarantees.", "benchmarks.", "reference/"
# Quarto adds these for any HTML output, in case it is a widget. Progress tables need neither.
WIDGET_SCRIPTS = (
    r'<script src="https://[^"]*/(require|jquery)\.min\.js"[^>]*></script>|<script[^>]*>define\(\'jquery\'.*?</script>'
)

site, root = Path(sys.argv[1]), Path(__file__).parent.parent
with tempfile.TemporaryDirectory() as folder:  # By way of the sdist, so that no stale file from `build/` gets in
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, root], check=True, stdout=subprocess.DEVNULL)
    wheel = Path(move(next(Path(folder).glob("*.whl")), site)).name

index = site / "index.html"
index.write_text(index.read_text().replace("WHEEL", wheel))
for page in site.rglob("*.html"):
    page.write_text(re.sub(WIDGET_SCRIPTS, "", page.read_text()))
search = site / "search.json"
entries = [entry for entry in json.loads(search.read_text()) if entry["href"].startswith(USER_PAGES)]
search.write_text(json.dumps(entries))
