PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test chaos lint format docs install

demo: $(INSTALLED)  ## Take a real model through every stage
	$(BIN)/modelyard run $(MODEL)

test: $(INSTALLED)  ## Run the tests, which fetch and start the servers that they need
	$(BIN)/pytest -n 2 --dist loadfile

chaos: $(INSTALLED)  ## Run 200 submissions through faults, which takes a while
	$(BIN)/python -m tests.chaos

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"modelyard needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 demo")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
