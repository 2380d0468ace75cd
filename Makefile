PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint export check-export

demo: .venv/ready  ## Train through a real out-of-memory error. ARGS="path/to/images" uses your own.
	$(BIN)/python -m fastai_memrecover.demo $(ARGS)

test: lint check-export  ## Everything that CI runs
	$(BIN)/nbdev-test --n-workers 2
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: .venv/ready  ## Write the modules from the notebooks
	$(BIN)/ruff format -q .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Exports into a copy without the generated files, so that an orphaned module shows up too.
check-export: .venv/ready
	@copy=$$(mktemp -d) && trap 'rm -rf $$copy' EXIT && mkdir $$copy/fastai_memrecover \
	&& cp -r nbs pyproject.toml $$copy && cp fastai_memrecover/__init__.py fastai_memrecover/py.typed $$copy/fastai_memrecover \
	&& (cd $$copy && nbdev-export) && diff -r -x __pycache__ fastai_memrecover $$copy/fastai_memrecover \
	&& echo "The modules match the notebooks."

.venv/ready: settings.ini setup.py pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
