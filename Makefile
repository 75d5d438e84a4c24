# Every target sets up what it needs. Only Python 3.11 or later and make are assumed.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# For the examples' scripts, which import frameworks directly.
export DO_NOT_TRACK ?= 1
export ORT_DISABLE_TELEMETRY ?= 1
# Two test files at a time. `make test PARALLEL=` runs one, as a debugger needs.
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: help setup tools demo lint format test test-examples test-models test-lowest test-cluster test-gpu bench bench-all chaos generate constraints clean

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  %-13s %s\n", $$1, $$2}' Makefile

setup: .venv/installed ## Install the project and its development tools into .venv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# This includes all that the demo needs.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all]' --group dev
	touch $@ .venv/installed-demo

.venv/installed-demo: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing torch and the demo's other libraries into .venv, which takes a few minutes"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[compile,sklearn,data]'
	touch $@

# A failure here is not the end: the tests that need these are skipped, and say why.
tools: setup ## Install the real programs and clients that the tests run against
	-hack/tools
	-hack/clients
	-hack/timm

demo: .venv/installed-demo ## Train three models on digits, serve them as one, load it, and fit it
	$(BIN)/python examples/digits/train.py
	$(BIN)/python examples/digits/demo.py

lint: setup ## Run ruff, strict mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup ## Format the code
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test: tools ## Run every test but those of the examples, the large models and the cluster
	$(BIN)/pytest $(PARALLEL) --ignore=tests/examples $(ARGS)

test-examples: tools ## Train and serve the examples that need no large model
	$(BIN)/pytest $(PARALLEL) tests/examples $(ARGS)

# In the environment of hack/timm, since DETR needs timm.
test-models: tools ## Run the Hugging Face tasks and examples on real models (downloads 4.5 GB)
	$${TOOLS_DIR:-.tools}/timm/bin/run-python -m pytest -m pretrained tests/pretrained $(ARGS)

test-lowest: tools ## Run a short choice of the tests at the lowest versions that pyproject.toml allows
	hack/test-lowest $(PARALLEL) $(ARGS)

test-cluster: tools ## Build the images and test on a real one-node cluster (needs root)
	hack/test-cluster $(ARGS)

test-gpu: setup ## Run the GPU tests and the GPU benchmark (needs a CUDA device)
	$(BIN)/pytest tests/gpu $(ARGS)
	$(BIN)/python -m benchmarks.gpu

bench: setup ## Measure the tabular ensemble beside Triton (needs wrk and iproute2)
	benchmarks/compare tabular-split-triton

bench-all: setup ## Measure every row of docs/performance.md beside its peer
	benchmarks/compare all

chaos: setup ## Run the long overload, fault, bad input, fuzz and soak tests (Linux; ARGS picks some)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m benchmarks.chaos $(ARGS)

generate: setup ## Write the CRD and the field reference from the spec
	$(BIN)/python -m ensemble_operator.crd
	$(BIN)/python hack/reference.py > docs/reference.md

constraints: ## Pin the versions that are installed in .venv; those of hack/timm are kept
	timm=$$(grep -E '^(timm|torchvision)==' constraints.txt); \
	(echo '# The versions that development, CI and the images use. Regenerate with `make constraints`.'; \
	 ($(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; echo "$$timm") | sort -fu) > constraints.txt

clean: ## Remove everything that the other targets made
	rm -rf .venv .tools .*_cache .hypothesis examples/*/artifacts
