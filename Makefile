# make train CONFIG=libero DATA=s3://bucket/demos CLUSTER=my-cluster.yaml ARGS="run.dir=s3://bucket/run"
CONFIG = tiny
PYTHON = python$(shell cat .python-version)
VENV = .venv
BIN = $(VENV)/bin
PRINT_VERSION = -c 'import sys; print(sys.version_info[:2])'
# Not from the environment: many clusters set DATA or CLUSTER for ends of their own.
DATA =
CLUSTER =
ARGS =
REPO =
FASTWAM =
# /dev/null takes the newest releases that pyproject.toml allows.
CONSTRAINTS = constraints.txt
MODEL = $(if $(DATA),$(error give MODEL=FOLDER, as `make train` printed it),runs/$(basename $(notdir $(CONFIG)))/model)
BENCHMARK = metaworld
OUT = $(MODEL)-$(BENCHMARK)

# make would drop these without a word, and train on something else.
GIVEN = $(foreach name,$(.VARIABLES),$(if $(findstring command line,$(origin $(name))),$(name)))
MISTAKEN = $(foreach name,$(GIVEN),$(if $(findstring .,$(name)),$(name))) \
  $(filter-out DATA CONFIG CLUSTER ARGS,$(filter DATA% CONFIG% CLUSTER% ARG% data config cluster args,$(GIVEN)))
$(if $(strip $(MISTAKEN)),$(error make does not take $(strip $(MISTAKEN)); give CONFIG, DATA, CLUSTER, or ARGS="key=value"))

# Each word stays text, whatever the shell would make of it.
quote = $(foreach word,$(1),'$(subst ','\'',$(word))')
SETTINGS = --config $(call quote,$(CONFIG)) $(if $(CLUSTER),--cluster $(call quote,$(CLUSTER)))
# A plain `make train` also leaves a clip of what its model imagines, in an episode that it has not been trained on.
IS_SAMPLE_RUN = $(if $(DATA)$(CLUSTER)$(ARGS)$(filter-out tiny,$(CONFIG)),,yes)
HELD_OUT_EPISODE = 120
# A Python that is not in a checkout's environment, as on a GPU machine with no network: make gpu-check RUN=python3
RUN = $(BIN)/python

# The dry run's own environment. It has the Python and the libraries of the GPU machines that wamkit is checked on.
DRY = $(VENV)/dry-run
OLDEST = torch==2.11.0 transformers==5.17.0 huggingface-hub==1.33.0
DRY_PYTEST = WAM_DRY_RUN_VENV="$(abspath $(DRY))" $(DRY)/bin/python -m pytest
# These two have environments of their own too. MuJoCo 3.3 and NumPy 1, which they need, have no build for Python 3.14.
LIBERO = $(VENV)/libero
OPENPI = $(VENV)/openpi
# So does LeRobot, whose bounds on torch and NumPy shut out the versions in constraints.txt.
LEROBOT = $(VENV)/lerobot
# A Python 3.12 to make those four from. Without one, micromamba installs it.
PYTHON312 =
EVAL_VENV = $(if $(filter libero,$(BENCHMARK)),$(LIBERO),$(VENV))

.PHONY: train preprocess eval libero-env publish test test-slow lint hooks gpu-check gpu-dry-run

train: $(VENV)/.installed
	$(BIN)/wam run $(SETTINGS) $(call quote,$(DATA)) $(ARGS)
	$(if $(IS_SAMPLE_RUN),$(BIN)/wam replay runs/tiny/model sample --episode $(HELD_OUT_EPISODE) --replan 32 --video runs/tiny/future.mp4)

preprocess: $(VENV)/.installed
	$(BIN)/wam run --prepare-only $(SETTINGS) $(call quote,$(DATA)) $(ARGS)

eval: $(EVAL_VENV)/.installed-$(BENCHMARK)
	$(EVAL_VENV)/bin/wam eval $(call quote,$(MODEL)) --benchmark $(BENCHMARK) --out $(call quote,$(OUT)) \
	  $(if $(CLUSTER),--cluster $(call quote,$(CLUSTER))) $(ARGS)

libero-env: $(LIBERO)/.installed-libero

publish: $(VENV)/.installed
	$(BIN)/wam publish $(call quote,$(MODEL)) --repo $(call quote,$(or $(REPO),$(error give REPO=OWNER/NAME))) $(ARGS)

test: $(VENV)/.installed-dev
	@# One worker is often waiting for a server or for other ranks, so three keep two cores busy.
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: $(VENV)/.installed-dev $(LEROBOT)/.installed $(DRY)/stand-in/libcuda.so.1
	$(BIN)/pytest -m slow -s $(ARGS)
	$(DRY_PYTEST) -n 2 -m slow tests/dry_run
	$(DRY_PYTEST) -m "slow or not slow" tests/test_layouts.py
	$(BIN)/python scripts/soak.py
	$(BIN)/python scripts/check_full_size.py

lint: $(VENV)/.installed-dev
	@mkdir -p .typing/wamkit
	@for name in checkpoints configs data_prep launchers pipeline; do ln -sfn ../../$$name .typing/wamkit/$$name; done
	@ln -sfn ../../clients/wamkit_client/wamkit_client .typing/wamkit/client
	@ln -sfn ../../launchers/api/__init__.py .typing/wamkit/__init__.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

hooks: $(VENV)/.installed-dev
	$(BIN)/pre-commit install --hook-type pre-commit --hook-type pre-push

gpu-check: $(if $(filter $(BIN)/python,$(RUN)),$(VENV)/.installed-dev)
	$(RUN) scripts/gpu_check.py $(if $(FASTWAM),--fastwam $(call quote,$(FASTWAM))) $(ARGS)

gpu-dry-run: $(DRY)/stand-in/libcuda.so.1
	@# Tests are handed out one at a time, in the order that tests/dry_run/conftest.py gives them.
	STAND_IN_NO_TUNING=1 $(DRY_PYTEST) -n 2 --dist load --maxschedchunk 1 \
	  tests/dry_run tests/test_oracle.py tests/test_private_names.py $(ARGS)

$(DRY)/stand-in/libcuda.so.1: $(DRY)/.installed tests/dry_run/stand_in/runtime.cpp tests/dry_run/stand_in/build.sh
	tests/dry_run/stand_in/build.sh $(DRY)

$(DRY)/bin/python $(LIBERO)/bin/python $(OPENPI)/bin/python $(LEROBOT)/bin/python: %/bin/python:
	@command -v $(or $(PYTHON312),micromamba) >/dev/null || \
	  { echo "$* needs Python 3.12: give PYTHON312=/path/to/python3.12, or install micromamba" >&2; exit 1; }
	$(if $(PYTHON312),$(PYTHON312) -m venv $*,micromamba create -y -q -p "$(abspath $*)" -c conda-forge python=3.12 pip)

$(DRY)/.installed: pyproject.toml constraints.txt | $(DRY)/bin/python
	grep -viE '^(torch|transformers|huggingface.hub)==' constraints.txt > $(DRY)/constraints.txt
	@# The last two hold headers that the stand-in is built with.
	$(DRY)/bin/python -m pip install --quiet -c $(DRY)/constraints.txt $(OLDEST) 'nvidia-cuda-cccl<13.1' 'nvidia-cuda-crt<13.1'
	$(DRY)/bin/python -m pip install --quiet -c $(DRY)/constraints.txt $(OLDEST) pytest pytest-xdist \
	  --ignore-requires-python -e '.[fp8]'
	@touch $@

$(LIBERO)/.installed-libero: pyproject.toml constraints.txt | $(LIBERO)/bin/python
	grep -viE '^(mujoco|numpy)==' constraints.txt > $(LIBERO)/constraints.txt
	@# This MuJoCo is the paper's, which --protocol paper needs. robosuite needs numba, which needs an older NumPy.
	$(LIBERO)/bin/python -m pip install --quiet -c $(LIBERO)/constraints.txt torch mujoco==3.3.2 numba
	$(LIBERO)/bin/python -m pip install --quiet -c $(LIBERO)/constraints.txt --ignore-requires-python -e '.[libero]'
	@touch $@

$(OPENPI)/.installed: | $(OPENPI)/bin/python
	$(OPENPI)/bin/python -m pip install --quiet openpi-client==0.1.2 typing_extensions
	@touch $@

$(LEROBOT)/.installed: $(wildcard clients/*/pyproject.toml) | $(LEROBOT)/bin/python
	$(LEROBOT)/bin/python -m pip install --quiet 'lerobot[core_scripts,feetech,pusht]==0.7.1' \
	  -e clients/wamkit_client -e clients/lerobot_policy_wamkit
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
	  { echo "wamkit needs Python 3.14: install it, or give PYTHON=/path/to/python3.14" >&2; exit 1; }
	@# An environment cannot change its Python.
	@test ! -e $(VENV)/pyvenv.cfg || test "$$($(BIN)/python $(PRINT_VERSION))" = "$$($(PYTHON) $(PRINT_VERSION))" || \
	  { echo "$(VENV) was made with another Python than $(PYTHON): run rm -rf $(VENV), and then make again" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@# DeepSpeed's build looks for torch.
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) torch
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e .
	@touch $@

$(VENV)/.installed-metaworld: $(VENV)/.installed
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e '.[metaworld]'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e '.[dev,metaworld]'
	@touch $@
