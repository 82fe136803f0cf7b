# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.ready
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
# A worker takes its tests in order, so a file's tests share their fixtures. One that runs out takes over another's.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist worksteal
ON_EVERY_VERSION := -m 'not slow or every_version'
# The oldest transformers that pyproject.toml admits, and the hub client that it needs.
OLDEST := $(abspath $(VENV))/oldest-transformers
OLDEST_PACKAGES := 'transformers==5.17.0' 'huggingface-hub<2'
# The families, the kit on a real model, and the one test in which a backend patches transformers.
OLDEST_TESTS := $(filter-out $(addprefix plugins/spcore-,train/ cuda/ npu/),$(PLUGINS)) tests/kit/test_mamba2.py \
	plugins/spcore-npu/tests/test_models.py::test_the_vision_tower_uses_the_fused_ops
# The newest torch, which is a CUDA build of about 3 GB. It runs without a GPU.
NEWEST := $(abspath $(VENV))/newest-torch
NEWEST_TESTS := tests/compat tests/stacks tests/model/test_overlap.py tests/examples/test_training.py \
	plugins/spcore-train plugins/spcore-llama plugins/spcore-qwen3next

export PATH := $(BIN):$(PATH)
# Without cached bytecode, each of the tests' many processes would compile what it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo test test-slow test-ci test-all test-device test-oldest test-newest \
	lint docs catalog snapshot sweep dist clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

setup: $(READY) ## Install spcore, every plugin and the development tools

# torch comes first: DeepSpeed's build looks for it. Building without isolation saves a minute over the plugins.
$(READY): requirements-dev.txt pyproject.toml $(PLUGINS:%=%pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --upgrade pip
	$(BIN)/python -m pip install -q 'flit_core>=3.11' setuptools wheel numpy psutil $$(grep '^torch==' requirements-dev.txt)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install -q --no-build-isolation -r requirements-dev.txt
	touch $@

$(OLDEST)/.ready: Makefile | $(READY)
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install -q --no-deps --target $(OLDEST) $(OLDEST_PACKAGES)
	touch $@

$(NEWEST)/.ready: requirements-newest.txt | $(READY)
	rm -rf $(NEWEST)
	$(BIN)/python -m pip install -q --no-compile --target $(NEWEST) -r requirements-newest.txt
	touch $@

demo: $(READY) ## Check a published checkpoint on 2 ranks (downloads 270 MB)
	$(BIN)/spcore check HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2

test: $(READY) ## Run the tests, less the slow ones
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(READY) ## Run the slow tests
	$(PYTEST) -m slow $(ARGS)

test-ci: $(READY) ## Run the quick and the slow tests in one go
	$(PYTEST) $(ARGS)

test-all: $(READY) ## Run every test, with the full matrices of families, ranks and strategies
	$(PYTEST) --full $(ARGS)

test-oldest: $(OLDEST)/.ready ## Run the families' tests on the oldest supported transformers
	PYTHONPATH=$(OLDEST) $(BIN)/python -c 'import transformers as t; assert t.__file__.startswith("$(OLDEST)")'
	PYTHONPATH=$(OLDEST) $(PYTEST) $(ON_EVERY_VERSION) $(or $(ARGS),$(OLDEST_TESTS))

test-newest: $(NEWEST)/.ready ## Run the training stacks and a sample of the families on the newest torch
	PYTHONPATH=$(NEWEST) $(BIN)/python -c 'import torch as t; assert t.__file__.startswith("$(NEWEST)"); print(t.__version__)'
	PYTHONPATH=$(NEWEST) $(PYTEST) $(ON_EVERY_VERSION) $(or $(ARGS),$(NEWEST_TESTS))

# It installs nothing, since such a machine may have no network: it takes PYTHON if that is given, or else $(VENV).
test-device: ## Check and time spcore on this machine's GPU or NPU, and write device-report.md
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) tests/device/run.py $(ARGS)

lint: $(READY) ## Run ruff, mypy and import-linter
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy spcore $(dir $(wildcard plugins/*/spcore_*/__init__.py))
	$(BIN)/lint-imports

docs: $(READY) ## Build the manual in site/; a broken link or anchor fails
	$(BIN)/mkdocs build --strict

catalog: $(READY) ## Regenerate spcore/host/catalog.py from the bundled plugins' examples
	$(BIN)/python .ci/catalog.py

snapshot: $(READY) ## Record the public interface of the commit RELEASE in tests/released/VERSION.txt
	$(if $(and $(RELEASE),$(VERSION)),,$(error Name both, as in `make snapshot RELEASE=HEAD VERSION=0.1.1`))
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && git archive $(RELEASE) | tar -x -C "$$tree" && \
	PYTHONPATH=$$tree$$(printf ':%s' "$$tree"/plugins/*) $(BIN)/python tests/released/interface.py \
		"$$tree" $$(git rev-parse --short $(RELEASE)) > "$$tree/snapshot" && mv "$$tree/snapshot" tests/released/$(VERSION).txt

sweep: $(READY) ## Check every model type in transformers, and rewrite the table in docs/
	$(BIN)/python plugins/spcore-generic/tests/sweep $(ARGS)

dist: $(READY) ## Build all wheels in dist/
	rm -rf dist
	$(BIN)/python -m pip wheel -q --no-deps --no-build-isolation -w dist . $(PLUGINS)

clean: ## Remove the environment, the wheels and the tools' caches
	rm -rf $(VENV) dist site .*_cache .hypothesis
