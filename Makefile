PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint export check-export kernels

demo: .venv/ready  ## Train through a real out-of-memory error. ARGS="path/to/images" uses your own.
	$(BIN)/python -m fastai_memrecover.demo $(ARGS)

test: lint check-export kernels  ## Everything that CI runs
	$(BIN)/nbdev-test --n-workers 2
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not alone"
	$(BIN)/pytest -q -m alone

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

# Small environments without torch, for the traceback tests. One whose Python is not installed is skipped.
kernels: $(addprefix .venv/kernels/,3.11-ipython7 3.11-ipython 3.13-ipython7 3.13-ipython)

.venv/kernels/%: VERSION = $(firstword $(subst -, ,$*))
.venv/kernels/%: | .venv/ready
	@if PYENV_VERSION=$(VERSION) python$(VERSION) -m venv $@; \
	then $@/bin/pip install -q $(if $(findstring ipython7,$*),ipython==7.34.0 ipykernel==6.17.1,ipykernel) || { rm -r $@; exit 1; }; \
	else echo "Python $(VERSION) was not found, so its kernel tests will be skipped."; fi

.venv/ready: settings.ini setup.py pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
