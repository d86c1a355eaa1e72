PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo starter test test-long bench lint docs reference wheel-check devkit-check gpu-check

setup: $(READY)

$(READY): requirements.txt pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	touch $@

demo: $(READY)
	$(BIN)/pcdet simulate data/simulated
	$(BIN)/python tools/train.py --cfg cfgs/simulated/second_small.yaml --val_interval 0

# Trains the starter model afresh, and puts it in the place of the one that ships.
starter: $(READY)
	$(BIN)/pcdet train --cfg cfgs/simulated/starter.yaml --output_dir output/starter
	$(BIN)/python tools/pack_starter.py output/starter/ckpt/best.pth

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-long: $(READY)
	$(BIN)/python -m pytest -m long --numprocesses 2 --dist worksteal

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(READY)
	$(BIN)/mkdocs build

reference: $(READY)
	$(BIN)/python -m manual

wheel-check: $(READY)
	bash .ci/check_wheel $(BIN)/python

# nuscenes-devkit pins an old numpy, so it gets an environment of its own.
devkit-check: $(READY)
	$(PYTHON) -m venv .venv/devkit
	.venv/devkit/bin/python -m pip install --quiet nuscenes-devkit==1.2.0
	PCDET_DEVKIT_PYTHON=$(CURDIR)/.venv/devkit/bin/python $(BIN)/python -m pytest tests/evaluation/test_nuscenes.py

# It takes the Python that you train with if that has torch. The kernel part needs only torch, triton and numpy.
gpu-check:
	@if [ ! -e $(READY) ] && $(PYTHON) -c "import torch" 2> /dev/null; then \
		$(PYTHON) -m benchmarks.gpu_check $(ARGS); \
	else \
		$(MAKE) --no-print-directory setup && $(BIN)/python -m benchmarks.gpu_check $(ARGS); \
	fi
