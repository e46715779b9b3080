# Each target first installs what it needs into .venv, and again whenever pyproject.toml changes.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SCAFFOLDS := $(VENV)/scaffolds

.PHONY: help demo test test-slow lint

help:
	@echo "make demo        build MiniLM across two backends and run it; MODEL=path takes your own"
	@echo "make test        run the quick tests; ARGS='-k name' goes to pytest"
	@echo "make test-slow   run the others"
	@echo "make lint        check style, types and the direction of imports"

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py $(if $(MODEL),"$(MODEL)")

test: $(VENV)/has-test
	$(BIN)/pytest -n auto $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	rm -rf $(SCAFFOLDS)
	for kind in c json; do \
	    $(BIN)/byoc new-plugin scaffold_$$kind --kind $$kind -o $(SCAFFOLDS)/$$kind >/dev/null; done
	PYTHONPATH=$(SCAFFOLDS)/c:$(SCAFFOLDS)/json $(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("byoc needs Python 3.11 or later: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# The extra dnnl installs nothing on a platform that has no oneDNN.
EXTRAS = dnnl
$(VENV)/has-test: EXTRAS = cuda,dnnl
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*,$(EXTRAS)]"
	@touch $@
