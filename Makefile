PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TINY := $(abspath $(VENV))/tiny
MOST_MEGABYTES := 286 # These are du's mebibytes, so the limit is 300 MB.
RACE_VENV ?= .venv-race
GPU_VENV ?= .venv-gpu
# A Jetson has no onnxruntime-gpu wheel and no room to export, so there the tests take a bundle (docs/gpu.md).
ifneq ($(wildcard /etc/nv_tegra_release),)
GPU_EXTRAS ?= tensorrt
endif
GPU_EXTRAS ?= export,ocr,gpu,tensorrt

# The hub's client overflows on a timeout of more than 24 days, so one that means "for ever" is shortened.
ifeq ($(shell test "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 2000000 && echo long),long)
export HF_HUB_ETAG_TIMEOUT := 2000000
endif

# Other versions of NVIDIA's bindings, which the tests compare signatures with.
ifeq ($(shell uname -sm),Linux x86_64)
BINDINGS := $(addprefix $(VENV)/bindings/,tensorrt-10 tensorrt-11 cuda-12)
endif
tensorrt-10 := tensorrt-cu12-bindings==10.3.0
tensorrt-11 := tensorrt-cu13-bindings==11.*
cuda-12 := cuda-bindings==12.*

.PHONY: demo tiny test test-install test-gpu race race-gpu

demo: $(VENV)/.installed
	$(BIN)/hcedge demo --overwrite

test: $(VENV)/.installed-test $(BINDINGS) tiny
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python .ci/resolve_extras.py
	HCEDGE_TINY=$(TINY) OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
	$(MAKE) -o tiny test-install

tiny: $(VENV)/.installed
	rm -rf $(TINY)
	$(BIN)/python -m tests.tiny $(TINY)

# The runtime as users install it: from a wheel, with nothing of the export side to hold its dependencies back.
test-install: tiny
	rm -rf $(VENV)/light
	$(PYTHON) -m venv $(VENV)/light
	$(VENV)/light/bin/pip install -q ".[cpu]"
	du -sm $(VENV)/light | awk '{ print $$1 " MB installed"; exit $$1 > $(MOST_MEGABYTES) }'
	cd $(TINY) && $(abspath $(VENV))/light/bin/hcedge parity bundle data/test.jsonl --reference reference.jsonl

# Runs Python with these arguments if there is an NVIDIA GPU. Only the first run installs, and so needs a network.
# Set GPU_PYTHON to use an environment that is ready instead.
GPU_PYTHON ?= $(GPU_VENV)/bin/python
GPU_INSTALLED := $(GPU_VENV)/.installed-$(GPU_EXTRAS)
on_gpu = @if nvidia-smi -L >/dev/null 2>&1 || test -e /etc/nv_tegra_release; then \
		$(if $(filter file,$(origin GPU_PYTHON)),$(MAKE) -s $(GPU_INSTALLED) &&) $(GPU_PYTHON) $(1); \
	else echo "Skipped: this machine has no NVIDIA GPU (nvidia-smi lists none, and it is no Jetson)."; fi

$(GPU_INSTALLED): pyproject.toml
	$(PYTHON) -m venv --system-site-packages $(GPU_VENV)
	$(GPU_VENV)/bin/pip install -q --upgrade pip
	$(GPU_VENV)/bin/pip install -e ".[$(GPU_EXTRAS)]" pytest hypothesis
	touch $@

test-gpu:
	$(call on_gpu,-m pytest tests/gpu -m gpu -q --tb=no -rN)

race-gpu:
	$(call on_gpu,-m benchmarks.race_gpu $(ARGS))

race: $(RACE_VENV)/.installed
	$(RACE_VENV)/bin/python -m benchmarks.race $(ARGS)

$(RACE_VENV)/.installed: pyproject.toml benchmarks/race/requirements.txt
	$(PYTHON) -m venv $(RACE_VENV)
	$(RACE_VENV)/bin/pip install -e ".[export,cpu,ocr,openvino]" -r benchmarks/race/requirements.txt
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[export,cpu,ocr]"
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[export,cpu,test]"
	touch $@ $(VENV)/.installed

$(VENV)/bindings/%: | $(BIN)/pip
	$(BIN)/pip install --no-deps --target $@ "$($*)"
