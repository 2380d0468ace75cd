#!/usr/bin/env bash
# Builds dist/. Then installs its wheel, its sdist and the last commit, each into a new environment with the newest
# dependencies, and runs the demo outside the checkout. An environment takes about 6 GB, and only one exists at a time.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"

rm -rf "$root/dist"
"$root/.venv/bin/pyproject-build" "$root"

for source in "$root"/dist/*.whl "$root"/dist/*.tar.gz "git+file://$root@$(git -C "$root" rev-parse HEAD)"; do
    echo "== $source"
    "$root/.venv/bin/python" -m venv --clear environment
    environment/bin/pip install -q --no-compile "$source"
    environment/bin/pip list | grep -E '^(fastai|fastai.memrecover|fastcore|torch) '
    environment/bin/python -m fastai_memrecover.demo --epochs 1
done
