PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

INSTALLED := $(VENV)/.installed

.PHONY: install serve test gpu-check lint docs clean

install: $(INSTALLED)

serve: $(INSTALLED)
	$(VENV)/bin/headway serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

gpu-check: $(INSTALLED)
	$(VENV)/bin/python benchmarks/gpu_check.py $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	PYTHONPATH=.import-path $(VENV)/bin/lint-imports --no-cache

docs: $(INSTALLED)
	$(VENV)/bin/mkdocs build

clean:
	rm -rf $(VENV) build *.egg-info kernels/cpu/*.so

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headway needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The old kernels go first: if the new ones don't compile, stale ones must not run in their place.
$(INSTALLED): pyproject.toml setup.py $(wildcard kernels/cpu/native/*) | $(VENV)/bin/pip
	rm -f kernels/cpu/*.so
	$(VENV)/bin/pip install --editable '.[dev]'
	touch $@
