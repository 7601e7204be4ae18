PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast test-bounds test-pythons lint schemas deploy-files rehearse benchmark soak outage oracle

demo: .venv/installed
	$(BIN)/bandit-worker demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-fast: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

# numba does not key its cache on this setting, so the checked kernels get a folder of their own.
test-bounds: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels $(BIN)/pytest -n 2 -m 'not slow' \
		tests/columns tests/bandits/models tests/pipeline tests/log tests/decision tests/formats

# uv takes each Python from the PATH, or else downloads it.
test-pythons: .venv/installed-dev
	$(BIN)/pip install --quiet uv
	for version in 3.11 3.12 3.13 3.14; do \
		$(BIN)/uv run --isolated --no-project --python $$version --with-editable '.[dev]' pytest -n 2 -m 'not slow' || exit; \
	done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/installed
	$(BIN)/python -m bandit_worker.cli.schemas schemas

# The lock keeps the versions that it has, where pyproject.toml allows. Delete it first to take the newest.
deploy-files: .venv/installed-dev
	$(BIN)/python -m deploy.generate
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra msk --extra redis --python-version 3.11 \
		--python-platform linux --generate-hashes --custom-compile-command 'make $@' --output-file deploy/image/requirements.txt

# With CI set, a missing program is a failure and not a skip.
rehearse: .venv/installed-dev
	CI=true $(BIN)/pytest -s tests/deploy/rehearsal.py

benchmark: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/python -m benchmarks

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak

outage: .venv/installed-dev
	$(BIN)/python -m tests.outage --minutes 60

oracle: .venv/installed-dev
	$(BIN)/python -m tests.oracle

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
