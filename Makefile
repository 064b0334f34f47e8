PYTHON ?= python3
BACKEND ?= tensorflow
BACKENDS ?= tensorflow jax torch
WORKERS ?= auto
VENV ?= .venv
BIN = $(VENV)/bin
# Pinned and installed first: a range would let pip fetch a newer build with gigabytes of CUDA.
TORCH = torch==2.13.0
# MLflow 3.1 can't open a database with a later SQLAlchemy.
OLDEST = keras==3.10.0 tensorflow==2.19.0 jax==0.7.0 numba==0.60.0 mlflow==3.1.0 "sqlalchemy<2.1"
# keras-hub 0.32 can't be imported on Keras 3.16.
HUB = "keras==3.15.*" keras-hub safetensors
# Modules are compiled as they are first imported, and then kept: tests start many processes.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL = pip install --quiet --no-compile
# The tests need three large environments, which uv installs in a third of pip's time.
UV_INSTALL = $(@D)/bin/$(PIP_INSTALL) uv && $(@D)/bin/uv pip install --quiet --python $(@D)
PYTEST = -m pytest -q -p no:cacheprovider

.PHONY: demo test quick lint docs bench test-shared test-triton test-oldest test-hub test-gpu \
	$(addprefix test-,tensorflow jax torch)

demo: $(VENV)/.installed-$(BACKEND)
	$(BIN)/keras-optim ablate --backend $(BACKEND)
	@echo "The commands above are in $(BIN). To put them on your path: source $(BIN)/activate"

# Two at a time, the longest first. The tiers with their own environments run while .venv is made.
test:
	$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going \
		test-shared $(addprefix test-,$(BACKENDS)) test-oldest test-triton test-hub docs lint

# Most of the tests' time goes into compiling tiny programs, so the compilers are told to hurry.
test-tensorflow: PLUGINS = -p tests.without_grappler
test-jax test-hub: export XLA_FLAGS = --xla_backend_optimization_level=0 \
	--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 \
	--xla_llvm_disable_expensive_passes=true
test-jax test-hub: export JAX_COMPILATION_CACHE_DIR = $(abspath build/jax-cache)
test-jax test-hub: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0.03

test-tensorflow test-jax test-torch: test-%: $(VENV)/.installed-dev
	TF_CPP_MIN_LOG_LEVEL=3 KERAS_BACKEND=$* $(BIN)/python $(PYTEST) $(PLUGINS) -m "not once"

# The tests that don't depend on the backend. Eager PyTorch compiles the least.
test-shared: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 KERAS_BACKEND=torch $(BIN)/python $(PYTEST) -m once

# The generated GPU kernels, run on the CPU by Triton's interpreter.
test-triton: $(VENV)/.installed-dev
	TRITON_INTERPRET=1 KERAS_BACKEND=torch $(BIN)/python $(PYTEST) -m triton -k "not portable and not plain"

# Imported after TensorFlow, MLflow 3.1 has absl close the stream that pytest captures.
test-oldest: $(VENV)-oldest/.installed
	for backend in tensorflow jax; do \
		KERAS_BACKEND=$$backend $(VENV)-oldest/bin/python $(PYTEST) -p mlflow -m oldest || exit; done

test-hub: $(VENV)-hub/.installed
	KERAS_BACKEND=jax $(VENV)-hub/bin/python $(PYTEST) tests/hub/fine_tuning.py

# For use between commits. Eager PyTorch compiles the least.
quick: $(VENV)/.installed-dev lint
	KERAS_BACKEND=torch $(BIN)/python $(PYTEST) -k "not compiled" \
		$(addprefix tests/optimizers/test_,$(addsuffix .py,rules own_rules groups habits))

# On whatever GPU $(PYTHON) finds. It installs nothing, and needs pytest-xdist but not MLflow.
test-gpu:
	KERAS_BACKEND=$(BACKEND) OMP_NUM_THREADS=1 $(PYTHON) $(PYTEST) -n $(WORKERS) --dist worksteal tests/optimizers
	KERAS_BACKEND=$(BACKEND) $(PYTHON) -m benchmarks gpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The site's pages are those in docs/, the README as its first, and the tutorial with its output.
docs: $(VENV)/.installed-dev
	rm -rf build/manual build/tutorial && mkdir -p build && cp -r docs build/manual
	sed -e 's|](docs/|](|g' -e 's|tutorial.ipynb|tutorial.md|g' README.md > build/manual/index.md
	sed 's|\.\./README.md|index.md|' docs/recipes.md > build/manual/recipes.md
	KERAS_BACKEND=jax MLFLOW_DISABLE_TELEMETRY=true PATH="$(abspath $(BIN)):$$PATH" \
		MLFLOW_TRACKING_URI=sqlite:///$(abspath build/tutorial/mlflow.db) \
		jupyter nbconvert --execute --to markdown --log-level WARN build/manual/tutorial.ipynb
	$(BIN)/zensical build --clean --strict

bench: $(VENV)/.installed-dev
	for backend in $(BACKENDS); do KERAS_BACKEND=$$backend $(BIN)/python -m benchmarks --write || exit; done

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(if $(filter torch,$*),$(BIN)/$(PIP_INSTALL) $(TORCH))
	$(BIN)/$(PIP_INSTALL) --editable ".[$*]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/$(PIP_INSTALL) $(TORCH)
	$(UV_INSTALL) --editable ".[dev]"
	touch $@

$(VENV)-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(UV_INSTALL) $(OLDEST) --editable ".[tracking,test]"
	touch $@

$(VENV)-hub/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(UV_INSTALL) $(HUB) --editable ".[jax,test]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
