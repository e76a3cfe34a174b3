# make train CONFIG=libero DATA=s3://bucket/demos CLUSTER=my-cluster.yaml ARGS="run.dir=s3://bucket/run"
CONFIG = tiny
PYTHON = python3
VENV = .venv
BIN = $(VENV)/bin
# Not from the environment: many clusters set DATA or CLUSTER for ends of their own.
DATA =
CLUSTER =
ARGS =
REPO =
FASTWAM =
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
# A Python that is not in a checkout's environment, as on a GPU machine with no network: make gpu-check RUN=python3
RUN = $(BIN)/python

.PHONY: train preprocess eval publish test test-slow lint gpu-check

train: $(VENV)/.installed
	$(BIN)/wam run $(SETTINGS) $(call quote,$(DATA)) $(ARGS)

preprocess: $(VENV)/.installed
	$(BIN)/wam run --prepare-only $(SETTINGS) $(call quote,$(DATA)) $(ARGS)

eval: $(VENV)/.installed-$(BENCHMARK)
	$(BIN)/wam eval $(call quote,$(MODEL)) --benchmark $(BENCHMARK) --out $(call quote,$(OUT)) \
	  $(if $(CLUSTER),--cluster $(call quote,$(CLUSTER))) $(ARGS)

publish: $(VENV)/.installed
	$(BIN)/wam publish $(call quote,$(MODEL)) --repo $(call quote,$(or $(REPO),$(error give REPO=OWNER/NAME))) $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow -s $(ARGS)
	$(BIN)/python scripts/soak.py
	$(BIN)/python scripts/check_full_size.py

lint: $(VENV)/.installed-dev
	@mkdir -p .typing/wamkit
	@for name in checkpoints configs data_prep launchers pipeline; do ln -sfn ../../$$name .typing/wamkit/$$name; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: $(if $(filter $(BIN)/python,$(RUN)),$(VENV)/.installed-dev)
	$(RUN) scripts/gpu_check.py $(if $(FASTWAM),--fastwam $(call quote,$(FASTWAM))) $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@# DeepSpeed's build looks for torch.
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-metaworld $(VENV)/.installed-libero: $(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,metaworld]'
	@touch $@
