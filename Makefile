PYTHON ?= python3
BIN := .venv/bin
# Generated code refuses a runtime older than its generator, so this stays as old as the SDK's lower bounds.
GRPCIO_TOOLS := grpcio-tools==1.62.3

.PHONY: install run test lint flags protos

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@# It declares an older transformers than ours, and runs with ours.
	$(BIN)/pip install -c constraints.txt --no-deps fms-model-optimizer
	touch $@

run: install
	$(BIN)/steeple serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

flags: install
	$(BIN)/python -m docs.flag_tables

.protoc:
	$(PYTHON) -m venv .protoc
	.protoc/bin/pip install $(GRPCIO_TOOLS)

protos: .protoc
	.protoc/bin/python -m grpc_tools.protoc -I protos --python_out=. --pyi_out=. --grpc_python_out=. protos/steeple/v1/*.proto
