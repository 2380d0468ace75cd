PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

TUTORIALS := $(wildcard nbs/tutorials/*.ipynb)
# The tutorials get a kernel each, since they limit its memory and leave errors in it. nbdev-test shares its processes.
EXECUTE := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore xargs -n 1 -P 2 $(BIN)/jupyter-execute
# Quarto runs only in its activated environment. IN_TEST keeps nbdev from rewriting _modidx.py under other jobs.
SITE := IN_TEST=1 PYTHONWARNINGS=ignore micromamba run -p $(CURDIR)/.site-tools

# The tests run with one of these two sets of packages in front of the environment's own.
FASTAI ?= $(shell grep -o 'fastai>[^ ]*' settings.ini)
newest := '$(FASTAI)' fastcore fasttransform fastprogress fastdownload
oldest := fastai==2.8.7 fastcore==1.12.42 fasttransform==0.0.2 fastprogress==1.0.5 fastdownload==0.0.7
overlay = rm -rf .venv/$(1) && $(BIN)/pip install -q --no-deps --target .venv/$(1) $($(1)) && PYTHONPATH=$(CURDIR)/.venv/$(1)
QUICK := tests/learner tests/test_stored.py tests/callbacks/test_attaching.py tests/callbacks/test_pickling.py

.PHONY: demo test test-newest test-oldest lint export check-export kernels tutorials check-tutorials docs check-pages readme check-readme check-release

demo: .venv/ready  ## Train through a real out-of-memory error. ARGS="path/to/images" uses your own.
	$(BIN)/python -m fastai_memrecover.demo $(ARGS)

test: lint check-export check-tutorials test-oldest test-newest  ## Lint, types, notebooks and tests
	$(BIN)/nbdev-test --n-workers 2

test-newest: .venv/ready kernels  ## Every test, on today's fastai. FASTAI=fastai lifts the upper bound.
	$(call overlay,newest) $(BIN)/pytest -q -n 2 --dist worksteal -m "not alone"
	PYTHONPATH=$(CURDIR)/.venv/newest $(BIN)/pytest -q -m alone

test-oldest: .venv/ready  ## The tests that depend most on fastai's insides, on the oldest fastai
	$(call overlay,oldest) $(BIN)/pytest -q -n 2 $(QUICK)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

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

tutorials: .venv/ready  ## Run the tutorials and save their output
	echo $(TUTORIALS) | $(EXECUTE) --inplace
	$(BIN)/nbdev-clean --fname nbs/tutorials

check-tutorials: .venv/ready
	echo $(TUTORIALS) | $(EXECUTE)

docs: check-readme  ## Build the site in _docs, and fail on a broken link, a local path, a warning or a CDN in it
	rm -rf _proc
	$(SITE) nbdev-docs --n-workers 2
	$(BIN)/python scripts/finish_site.py _docs
	$(SITE) lychee --offline --include-fragments --no-progress '_docs/**/*.html'
	! grep -rnE --include '*.html' '$(CURDIR)/|/(home|Users|root|tmp)/|site-packages|Warning:|src="https?:' _docs

check-pages: .venv/ready  ## After make docs: install from the site into a new environment, and run each user page's code there
	OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore $(BIN)/python scripts/check_pages.py _docs

readme: .venv/ready .site-tools/ready nbs/nbdev.yml  ## Write README.md from nbs/index.ipynb
	$(SITE) nbdev-readme

check-readme: .venv/ready .site-tools/ready nbs/nbdev.yml
	@copy=$$(mktemp -d) && trap 'rm -rf $$copy' EXIT && cp -rL nbs pyproject.toml $$copy \
	&& (cd $$copy && $(SITE) nbdev-readme) && diff README.md $$copy/README.md \
	&& echo "README.md matches nbs/index.ipynb."
	$(SITE) lychee --offline --no-progress README.md

check-release: .venv/ready  ## Install the wheel, the sdist and the last commit afresh, and run the demo from each
	scripts/check_release.sh

# nbdev-readme wants this file. The site leaves it out, since it assumes a public address.
nbs/nbdev.yml: | .venv/ready
	$(BIN)/python -c "from nbdev.quarto import refresh_quarto_yml; refresh_quarto_yml()"

.site-tools/ready:
	micromamba create -q -y -p $(CURDIR)/.site-tools --override-channels -c conda-forge quarto=1.9.38 lychee=0.23.0
	touch $@

# Small environments without torch, for the traceback tests. One whose Python is not installed is skipped.
kernels: $(addprefix .venv/kernels/,3.11-ipython7 3.11-ipython 3.13-ipython7 3.13-ipython)

.venv/kernels/%: VERSION = $(firstword $(subst -, ,$*))
.venv/kernels/%: | $(BIN)/python
	@if PYENV_VERSION=$(VERSION) python$(VERSION) -m venv $@; \
	then $@/bin/pip install -q $(if $(findstring ipython7,$*),ipython==7.34.0 ipykernel==6.17.1,ipykernel) || { rm -r $@; exit 1; }; \
	else echo "Python $(VERSION) was not found, so its kernel tests will be skipped."; fi

.venv/ready: settings.ini setup.py pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
