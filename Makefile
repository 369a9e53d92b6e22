PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Python compiles the few modules that are imported, once. Having pip compile them all takes minutes.
unexport PYTHONDONTWRITEBYTECODE
USER_PATH := $(PATH)
export PATH := $(abspath $(BIN)):$(PATH)
# These are about the CPU, and `LLM` would choose a GPU if it saw one.
run bench bench-parts: export CUDA_VISIBLE_DEVICES :=
STAGES := $(BIN)/python -m jenkins.run --disable-fail-fast
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(PYTEST) --numprocesses auto --maxprocesses 4 --dist worksteal

CPP := $(shell find cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu')
FORMATTED := $(CPP) $(wildcard benchmarks/engines/*.cpp benchmarks/engines/*.h)
CMAKE := CMakeLists.txt $(shell find cpp -name CMakeLists.txt)

.PHONY: help run build test test-post-merge gpu-wheels gpu-check lint format bench bench-parts clean

help: ## List these commands
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-16s %s\n", $$1, $$2}'

run: $(VENV)/.built ## Answer a prompt on the NVFP4 cache; PROMPT="..." gives your own
	$(BIN)/python examples/quickstart.py $${PROMPT:+"$$PROMPT"}

build: $(VENV)/.dev ## Set up .venv with the kernels and the tools

test: $(VENV)/.dev ## Run the pre-merge stages, with FLAGS="..." for their runner; or only pytest, with ARGS="..."
	$(if $(ARGS),$(PARALLEL_PYTEST) $(ARGS),$(STAGES) $(FLAGS))

test-post-merge: $(VENV)/.dev ## Run the long stages: larger models, the accuracy matrix, more sanitizers, installing
	$(if $(ARGS),$(PYTEST) -m post_merge $(ARGS),$(STAGES) --stage-list '*-Post-Merge' $(FLAGS))

gpu-wheels: ## Gather in wheels/ what `make gpu-check` needs on a host without a network
	PATH="$(USER_PATH)" $(PYTHON) -m benchmarks.gpu.wheels $(ARGS)

gpu-check: ## On a GPU: test, sanitize and time the engine with PYTHON's own torch; ARGS=--help lists the options
	PATH="$(USER_PATH)" $(PYTHON) -m benchmarks.gpu.check $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/.dev ## Format Python and C++
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(FORMATTED)

bench: $(VENV)/.dev ## Measure us beside each installed peer, on an idle machine; ARGS=--help lists the options
	$(BIN)/python -m benchmarks.end_to_end $(ARGS)

bench-parts: $(VENV)/.dev ## Measure the kernels, families, adapters, drafts, disk tier, memory, scheduling, growth and start-up
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.weight_products
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.current_models
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.speculative
	$(BIN)/python -m benchmarks.disk_tier
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scheduling
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.start_up

clean: ## Remove the environment and the builds
	rm -rf $(VENV) build

$(VENV)/.tools: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) scikit-build-core nanobind cmake ninja
	@touch $@

# The build folder is kept, so that a change to the C++ compiles only what it touches.
INSTALL := $(PIP) --no-build-isolation --config-settings build-dir=build/module --editable

$(VENV)/.built: $(VENV)/.tools $(CPP) $(CMAKE)
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: $(VENV)/.built
	$(INSTALL) '.[dev]'
	@touch $@
