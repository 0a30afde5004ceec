PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# Tests wait for about half of their time, so four workers keep two cores busy. Each worker costs seconds of
# imports, so more do not help. Files stay whole, since their tests share servers, and conftest.py orders them.
JOBS ?= 4
PYTEST := $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: install run test test-full lint

install: .venv/installed

# torch goes first, so that no other package's range picks another build of it.
# dflash is an oracle for the tests. It pins other versions of our packages, so it comes without them.
.venv/installed: pyproject.toml constraints.txt $(shell find engine/native -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -q torch==2.13.0 -c constraints.txt
	$(BIN)/pip install --disable-pip-version-check -q -e '.[dev]' -c constraints.txt
	$(BIN)/pip install --disable-pip-version-check -q --no-deps dflash -c constraints.txt
	touch $@

run: install
	exec $(BIN)/foredraft serve $(MODEL) --draft $(DRAFT) --demo $(ARGS)

test: install
	@scripts/find-programs
	$(PYTEST) $(ARGS)

test-full: install
	@scripts/find-programs
	$(PYTEST) -m 'full or not full' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/check-protos
