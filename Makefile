PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test test-lowest test-newest verify lint docs benchmarks

demo: $(VENV)/.base
	$(BIN)/mixedstate demo --overwrite

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

# The same with the lowest version that is declared of each library that users install.
test-lowest:
	$(MAKE) .venv-lowest/.dev VENV=.venv-lowest
	.venv-lowest/bin/pip install -q uv
	.venv-lowest/bin/uv pip compile -q pyproject.toml --python .venv-lowest/bin/python --no-deps \
		--resolution lowest-direct --extra testing --extra rasters --extra dask -o .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install -q -c .venv-lowest/lowest.txt -e ".[dev]"
	$(MAKE) test VENV=.venv-lowest

test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(NEWEST_PYTHON)

# The laws again, on ten times the examples and with fresh seeds.
verify: $(VENV)/.dev
	MIXEDSTATE_VERIFY=deep $(BIN)/pytest -q -n auto --maxprocesses 4 -k "law or guarantee or claims or generated or depth"

# inference/ and models/ lie within the package only once it is installed, so that copy is checked.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install -q --no-deps --no-compile --no-build-isolation --target build/installed .
	cd build/installed && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p mixedstate
	cd build/installed && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

docs: lint
	$(BIN)/python scripts/command_reference.py > build/commands.md
	$(BIN)/zensical build --clean --strict

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/run.py $(if $(DATA),--data $(DATA)) $(ONLY)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $(VENV)/.base $@

# PGMax's own requirements would replace JAX with an old one.
$(VENV)/.benchmarks: $(VENV)/.base
	$(BIN)/pip install -q -e ".[benchmarks]"
	$(BIN)/pip install -q --no-deps pgmax
	touch $@
