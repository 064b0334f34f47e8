PYTHON ?= python3
BACKEND ?= tensorflow
BACKENDS ?= tensorflow jax torch
VENV ?= .venv
BIN = $(VENV)/bin
# Pinned and installed first: a range would let pip fetch a newer build with gigabytes of CUDA.
TORCH = torch==2.13.0

.PHONY: demo test lint bench test-shared $(addprefix test-,tensorflow jax torch)

demo: $(VENV)/.installed-$(BACKEND)
	$(BIN)/keras-optim ablate --backend $(BACKEND)
	@echo "The commands above are in $(BIN). To put them on your path: source $(BIN)/activate"

test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going \
		test-shared $(addprefix test-,$(BACKENDS)) lint

test-tensorflow test-jax test-torch: test-%: $(VENV)/.installed-dev
	KERAS_BACKEND=$* $(BIN)/pytest -q -m "not once" -p no:cacheprovider

# The tests that don't depend on the backend.
test-shared: $(VENV)/.installed-dev
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q -m once -p no:cacheprovider

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev
	for backend in $(BACKENDS); do KERAS_BACKEND=$$backend $(BIN)/python -m benchmarks || exit; done

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(if $(filter torch dev,$*),$(BIN)/pip install --quiet --no-compile $(TORCH))
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
