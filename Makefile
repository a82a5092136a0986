PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

INSTALLED := $(VENV)/.installed
HAS_TORCH := $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'

.PHONY: install serve test gpu-check lint docs clean

install: $(INSTALLED)

serve: $(INSTALLED)
	$(VENV)/bin/headway serve $(MODEL) $(ARGS)

# Tests start many processes. Where Python may not write bytecode, each would compile the edited modules again.
test: $(INSTALLED)
	$(VENV)/bin/python -m compileall -q server kernels
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# A machine with a GPU often has torch and no network, so a Python that has torch is used as it is.
gpu-check:
	@[ ! -e $(INSTALLED) ] && $(HAS_TORCH) || $(MAKE) --no-print-directory install
	@$$([ -e $(INSTALLED) ] && echo $(VENV)/bin/python || echo $(PYTHON)) benchmarks/gpu_check.py $(ARGS)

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
$(INSTALLED): pyproject.toml setup.py $(wildcard kernels/cpu/native/*.h kernels/cpu/native/*/*) | $(VENV)/bin/pip
	rm -f kernels/cpu/*.so
	$(VENV)/bin/pip install --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q server kernels
	touch $@
