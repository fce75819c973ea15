PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/installed
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal


.PHONY: install demo test test-fast bench race conformance faults packaging prometheus lint hooks lock cdk-app

install: $(VENV)

# Progress goes to standard error, because the CDK CLI reaches this rule through cdk-app.
$(VENV): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Joiner needs Python 3.11 or later: make PYTHON=python3.13 ...")'
	$(PYTHON) -m venv .venv >&2
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.txt uv >&2
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --requirement requirements.txt >&2
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --editable . >&2
	@touch $@

demo: $(VENV)
	@exec $(BIN)/joiner demo

test: $(VENV)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The tests that need no control plane and no CDK synthesis.
test-fast: $(VENV)
	$(BIN)/pytest $(PARALLEL) tests/planning tests/manifests tests/adapters tests/stored $(ARGS)

bench: $(VENV)
	$(BIN)/python -m bench $(if $(DATA),--data $(DATA)) $(ONLY)

race: $(VENV)
	@exec $(BIN)/python -m bench.race --controller="$(CONTROLLER)" --crds="$(CRDS)" --data="$(DATA)" --only="$(ONLY)" \
		--contestants="$(CONTESTANTS)" $(if $(SEEDS),--seeds="$(SEEDS)") $(if $(JOBS),--jobs="$(JOBS)") \
		$(if $(MINUTES),--minutes="$(MINUTES)") $(if $(SCALE),--scale="$(SCALE)") $(if $(filter-out 0,$(AGAIN)),--again)

SEED ?= 0
LOOP_EVERY ?= 10
conformance: $(VENV)
	CONFORMANCE_RUNS=$(or $(RUNS),1000) CONFORMANCE_SEED=$(SEED) CONFORMANCE_LOOP_EVERY=$(LOOP_EVERY) \
		$(BIN)/pytest tests/conformance $(ARGS)

faults: $(VENV)
	FAULT_RUNS=$(or $(RUNS),500) FAULT_SEED=$(SEED) $(BIN)/pytest $(PARALLEL) tests/faults/test_schedules.py $(ARGS)

packaging: $(VENV)
	$(BIN)/pytest tests/installs.py $(ARGS)

prometheus: $(VENV)
	PROMETHEUS="$(PROMETHEUS)" $(BIN)/pytest tests/prometheus.py $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: $(VENV)
	$(BIN)/pre-commit install

cdk-app: $(VENV)
	@$(BIN)/python app.py

# The layer's pins come first, so that the tests run against the versions that ship.
lock:
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 --group layer \
		--output-file layers/joiner/requirements.lock
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 --extra dev \
		--constraint layers/joiner/requirements.lock pyproject.toml --output-file requirements.txt
