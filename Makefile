PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
# The directory that data_scripts/ fills.
DATA ?= data
BENCHMARKS := versus_leaspy crosses scale brains forecasts forecasts-ablation covariates saem_vs_svi sweep \
	counts scale-images brains-volumes mnist image_forecasts geometry reading exact_sampler \
	validity validity-null validity-convergence calibration calibration-bootstrap calibration-loo \
	trials groups events events-dropout subtypes subtypes-choice speed image_calibration group_maps shapes

.PHONY: demo test lint examples docs notebooks bench lock

demo: .venv/demo
	$(BIN)/pyromix demo

test: .venv/dev
	OMP_NUM_THREADS=1 PYROMIX_DATA=$(DATA) $(BIN)/pytest -q -n auto --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual's examples, the notebooks and the commands, from a wheel installed outside the checkout.
examples: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto tests/installed

docs: .venv/dev
	$(BIN)/mkdocs build --strict --quiet

notebooks: .venv/dev
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

bench: $(BENCHMARKS:%=bench-%)

# bench-scale-images runs `scale.py --images`.
bench-%: .venv-bench/ready
	cd benchmarks && OMP_NUM_THREADS=1 ../.venv-bench/bin/python -m $(subst -, --,$*) --data $(abspath $(DATA))

# Moves every dependency to its latest release.
lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("pyromix needs Python 3.15: pass PYTHON=...")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint requirements.lock uv

.venv/demo: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --constraint requirements.lock --editable ".[data]"
	touch $@

.venv/dev: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --constraint requirements.lock --editable ".[dev]"
	touch $@

# The peers' version pins conflict with pyromix's, so they get a separate environment.
.venv-bench/ready: pyproject.toml benchmarks/peers.txt benchmarks/peers-no-deps.txt | $(BIN)/uv
	$(PYTHON) -m venv --clear .venv-bench
	$(INSTALL) --python .venv-bench/bin/python --requirement benchmarks/peers.txt --editable ".[data,experiments]"
	$(INSTALL) --python .venv-bench/bin/python --no-deps --requirement benchmarks/peers-no-deps.txt
	touch $@
