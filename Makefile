run: MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
bench: MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0
ROUNDS ?= 5
MINUTES ?= 20
LISTEN ?= 127.0.0.1:50051

NATIVE_SOURCES := $(wildcard native/*.h native/*/*.h native/*/*.cpp)
CXX_SOURCES := $(NATIVE_SOURCES) $(wildcard benchmarks/*.cpp tests/native/*.h tests/native/*.cpp)

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: run install test test-clients test-fast test-models lint bench dist soak stubs tools

run: install
	@exec .venv/bin/warmlane up --model '$(MODEL)' --listen '$(LISTEN)' --sample

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt scripts/compile-llama scripts/llama.cmake $(NATIVE_SOURCES) $(wildcard native/*.py)
	@scripts/install
	@touch $@

# The tests start hundreds of processes, which must not each compile the source.
test: install tools
	@.venv/bin/python -m compileall -q protos services
	.venv/bin/pytest

test-clients: install
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[clients]'
	.venv/bin/pytest tests/clients

test-fast: install
	.venv/bin/pytest --fast --quiet -rfE --durations=3

test-models: install
	.venv/bin/python -m benchmarks.trained_models

lint: install tools
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	scripts/check-protos

bench: install
	$(if $(LLAMA_SERVER),,$(error name the peer: make bench LLAMA_SERVER=/path/to/llama-server))
	.venv/bin/python -m benchmarks.compare '$(LLAMA_SERVER)' '$(MODEL)' $(WORKLOADS) --rounds $(ROUNDS)

# Wheels of warmlane and llama.cpp, for machines that have no compiler.
dist: install
	rm -rf dist
	scripts/compile-llama .venv/bin/python dist portable
	.venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .

soak: install tools
	.venv/bin/python -m tests.soak --minutes $(MINUTES)

stubs: install
	scripts/stubs

tools: install
	@scripts/install-tools
