PYTHON_VERSION := $(shell cat .python-version)
# The interpreters that uv and pyenv manage need not be on PATH.
PYTHON ?= $(shell python$(PYTHON_VERSION) -c 'import sys; print(sys.executable)' 2>/dev/null \
	|| uv python find --system $(PYTHON_VERSION) 2>/dev/null \
	|| PYENV_VERSION=$(PYTHON_VERSION) pyenv which python 2>/dev/null \
	|| echo python$(PYTHON_VERSION))
PRINT_VERSION := -c 'import sys; print(sys.version_info[:2])'
BIN := .venv/bin

.PHONY: demo lint test pytest install

# make demo FOOTAGE=my-camera [CLASSES=person,car] adapts the model to your own videos or pictures.
demo: install
	$(BIN)/lowsight quickstart $(if $(FOOTAGE),--footage "$$FOOTAGE") $(if $(CLASSES),--class "$$CLASSES")

test: lint pytest

# Each file stays in one worker, so its fixtures are built once. tests/conftest.py sets the order.
pytest: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 20

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	@"$(PYTHON)" -c '' 2>/dev/null || { \
		echo "Cannot run $(PYTHON). Python $(PYTHON_VERSION) is needed, since onnxruntime and ray have no build for 3.15."; \
		echo "Get it with 'uv python install $(PYTHON_VERSION)' or from python.org, or pass PYTHON=/path/to/python."; \
		exit 1; } >&2
	@# An environment of another Python version cannot be upgraded in place.
	@[ "$$("$(PYTHON)" $(PRINT_VERSION))" = "$$($(BIN)/python $(PRINT_VERSION) 2>/dev/null)" ] || "$(PYTHON)" -m venv --clear .venv
	$(BIN)/pip install --quiet "pip>=23.2"
	$(BIN)/pip install --no-compile --editable ".[dev]"
	@# On all cores, which pip does not use. Some packages ship files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -j 0 -qq .venv/lib lowsight pipeline train export serve || true
	touch $@
