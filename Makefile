PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/shardline run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --stages 2 --max-tokens 200

test: $(VENV)/.installed-dev
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.PHONY: schema
schema: $(VENV)/.installed
	$(BIN)/python -P -m shardline.config.schema > config/rollout.schema.json

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed

.PHONY: proto
proto: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -I .typing --python_out=.typing --pyi_out=.typing \
		--grpc_python_out=.typing shardline/client/shardline.proto

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/cpu.py

.PHONY: chaos
chaos: $(VENV)/.installed-dev
	$(BIN)/python tests/support/chaos.py

# This uses the machine's own Python, which needs NumPy and CuPy.
.PHONY: gpu-check
gpu-check:
	$(PYTHON) benchmarks/gpu_check $(ARGS)
