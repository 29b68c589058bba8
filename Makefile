PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed
VLLM := .venv/vllm

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm test-cluster chaos lint format docs install install-vllm

demo: $(INSTALLED)  ## Take a real model through every stage
	$(BIN)/modelyard run $(MODEL)

test: $(INSTALLED)  ## Run the tests, which fetch and start the servers that they need
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test-vllm: $(INSTALLED) install-vllm  ## Run the tests that need the real vLLM, on the CPU
	$(BIN)/pytest -n 2 --dist loadfile tests/real_vllm

test-cluster: $(INSTALLED)  ## Build the images and test the chart on a real node, as root
	$(BIN)/python -m tests.real_cluster

chaos: $(INSTALLED)  ## Run 2,000 faults, which takes a while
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
	$(BIN)/python -m docs.generate

install: $(INSTALLED)

install-vllm: $(VLLM)/installed

# Debian's python3 lacks ensurepip until python3-venv is installed. Any pip can fill a venv too.
define make_venv
	test -x $(1)/bin/pip || { $(PYTHON) -m venv --without-pip $(1) && { \
		$(1)/bin/python -m ensurepip --default-pip >/dev/null 2>&1 || \
		$(PYTHON) -m pip --python $(1)/bin/python install --quiet pip || \
		{ echo "$(PYTHON) has neither ensurepip nor pip. Install python3-venv." >&2; false; }; }; }
endef

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"modelyard needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 demo")'
	@$(call make_venv,.venv)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM)/installed: tests/real_vllm/requirements.txt | $(INSTALLED)
	@$(call make_venv,$(VLLM))
	$(VLLM)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	touch $@
