PYTHON ?= python3
ARGS ?=
VLLM_PYTHON ?= .servers/vllm-gpu/bin/python
BIN := .venv/bin
ENGINE_EXTRA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo gpu || echo engine)
# Most installed modules are never imported, so bytecode is written on first use.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# mypy hides the errors of whatever it finds through PYTHONPATH.
unexport PYTHONPATH

.PHONY: run dev test test-gpu test-servers test-install test-floors bench notebooks lint

run: .venv/.$(ENGINE_EXTRA)
	$(BIN)/diagnose sweep --concurrency 1,50,100 $(ARGS)

dev: .venv/.dev-$(ENGINE_EXTRA)

test: .venv/.dev-$(ENGINE_EXTRA)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-gpu: .venv/.dev-$(ENGINE_EXTRA)
	@test $(ENGINE_EXTRA) = gpu || { echo "nvidia-smi lists no GPU."; exit 2; }
	$(BIN)/python -m pytest tests/gpu $(ARGS)

test-servers: .venv/.dev-$(ENGINE_EXTRA)
	$(BIN)/python -m pytest -m servers tests/servers $(ARGS)

test-install: .venv/.dev-$(ENGINE_EXTRA)
	nice -n 19 $(BIN)/python -m pytest -m install tests/test_install.py

test-floors:
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) tests/support/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet --no-compile --constraint .venv-floors/floors.txt --editable '.[dev]'
	.venv-floors/bin/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

bench: .venv/.$(ENGINE_EXTRA) $(if $(filter file,$(origin VLLM_PYTHON)),.servers/vllm-gpu/.installed)
	$(BIN)/python -m benchmarks.engine_speed --vllm-python $(VLLM_PYTHON) $(ARGS)

.servers/vllm-gpu/.installed:
	@test $(ENGINE_EXTRA) = gpu || { echo "nvidia-smi lists no GPU."; exit 2; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet vllm==0.26.0
	touch $@

notebooks: .venv/.dev-$(ENGINE_EXTRA)
	$(BIN)/python -m tests.support.notebooks

lint: .venv/.dev-$(ENGINE_EXTRA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=. $(BIN)/lint-imports --no-cache
	nice -n 19 $(BIN)/mypy -p batchscope
	nice -n 19 $(BIN)/mypy benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .venv

.venv/.$(ENGINE_EXTRA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(ENGINE_EXTRA)]'
	touch $@

.venv/.dev-$(ENGINE_EXTRA): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/python tests/support/uv_install.py --constraint constraints.txt --editable '.[dev,$(ENGINE_EXTRA)]'
	touch $@ .venv/.$(ENGINE_EXTRA)
