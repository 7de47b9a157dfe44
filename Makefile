PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test check dashboards gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py $(wildcard engine/outrider/kernels/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Outrider needs Python 3.11 or newer: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

serve: install
	exec $(BIN)/outrider serve $(ARGS)

test: install
	scripts/services.sh install
	scripts/tools.sh
	$(BIN)/pytest $(ARGS)

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboards: install
	$(BIN)/python dashboards/build.py

# It installs nothing: PYTHON needs torch, triton, transformers and pytest.
gpu-check:
	PYTHONPATH=engine $(PYTHON) -m pytest -q tests/gpu
	PYTHONPATH=engine $(PYTHON) benchmarks/gpu.py
