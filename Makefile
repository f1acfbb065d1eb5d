PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo bytecode frameworks test test-all lint bench bench-scaling bench-gpu

# A 3x3 layer of ResNet-18.
demo: .venv/demo.stamp
	$(BIN)/tilegauge tune conv2d --name resnet18_layer1 --in-h 56 --in-c 64 --out-c 64 --kernel-h 3 --pad-h 1 \
		--peer --budget 30s -o tuned

# Tests and benchmarks start tilegauge many times, and an editable install may have no bytecode.
bytecode: .venv/dev.stamp
	$(BIN)/python -m compileall -q src

# Without these, their tests skip. Triton's interpreter takes PyTorch's tensors too.
frameworks: .venv/frameworks.stamp

# The tests that are marked `fast`, which cross every layer.
test: bytecode
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "fast and not idle"

test-all: frameworks test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not fast and not idle"
	$(BIN)/pytest -m idle

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pyrefly check
	$(BIN)/lint-imports

# ARGS may name tables, or another commit: see docs/performance.md.
bench: bytecode .venv/bench.stamp
	$(BIN)/python benchmarks/run.py $(ARGS)

# From one core to all, beside ONNX Runtime and OpenVINO.
bench-scaling: bytecode .venv/bench.stamp
	$(BIN)/python benchmarks/run.py scaling $(ARGS)

# It installs nothing, since a machine with a card may have no network.
bench-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[onnx]'
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/frameworks.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet torch==2.13.0 transformers --editable '.[jax,tflite]'
	touch $@

# Without its dependencies, OpenVINO has no telemetry. It needs only NumPy.
.venv/bench.stamp: .venv/frameworks.stamp
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/pip install --quiet gguf pillow scikit-image scikit-learn
	touch $@
