PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
CPP := $(shell find csrc tests examples -name '*.cpp' -o -name '*.h')

.PHONY: build demo test test-slow test-pretrained test-matrix test-arm bench bench-manual bench-manual-avx2 bench-manual-xeon fuzz fuzz-models fuzz-in-place wheel sanitize sanitize-quick lint format

.venv/ready: requirements-dev.txt requirements-test.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# The editable install registers the torch.compile backend.
.venv/installed: .venv/ready pyproject.toml
	TORCH_EXT_TARGETS=all $(BIN)/pip install --verbose --no-build-isolation --no-deps --editable .
	touch $@

build: .venv/installed
	TORCH_EXT_TARGETS=all $(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python examples/classify.py $(if $(IMAGE),"$(IMAGE)")

# Most tests use one core. OpenMP's idle threads must sleep, or they would spin on the other process's.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

test: build
	HF_HUB_OFFLINE=1 $(PYTEST) $(ARGS)

test-pretrained: build
	$(PYTEST) -m pretrained $(ARGS)

test-arm: .venv/ready
	.ci/arm $(ARGS)

test-slow: build sanitize-quick
	$(PYTEST) -m "slow and not pretrained" $(ARGS)

# The oldest Python and torch that the README names, and the newest.
test-matrix: .venv/ready
	PINS=torchao==0.15.0 .ci/matrix 3.10 2.9.1 $(ARGS)
	.ci/matrix 3.15 2.16.0 $(ARGS)

# OpenVINO's core needs only NumPy. Its dependencies would bring telemetry.
.venv/peers: .venv/ready
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

# Left to itself, NumPy's OpenBLAS picks its best kernels.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks
RESULTS := build/benchmarks
TOO_SLOW_AT_BATCH_8 := vae_decoder|upscaler|vocoder|crnn|vit_b_16|whisper_encoder|swin_t
# OpenVINO crashes when it compiles Swin-T in int8.
networks = networks --no-inductor --filter '^network (?!.*(batch 8|others|trained|int8 attention swin_t))$(1)' --rounds 5
networks_at_batch_8 = networks --no-inductor --filter '^network (?!.*(others|$(TOO_SLOW_AT_BATCH_8))).*batch 8' --rounds 3

bench: build .venv/peers
	$(BENCH) $(ARGS)

# Measures what docs/performance_tables.md shows, and rewrites its tables.
bench-manual: build .venv/peers
	$(BENCH) $(call networks,) --output $(RESULTS)/networks
	$(BENCH) $(networks_at_batch_8) --output $(RESULTS)/networks-batch-8
	$(BENCH) --output $(RESULTS)/operators
	$(BENCH).precisions
	$(BENCH) libraries --rounds 5 --output $(RESULTS)/libraries
	$(BENCH) generation --cases short long
	$(BENCH) generation --cases batch beams --precisions float32 --output $(RESULTS)/generation-batches
	$(BENCH) encoders --rounds 5 --output $(RESULTS)/encoders
	$(BENCH).startup
	$(BENCH).threads
	$(BENCH).engine
	$(BENCH).resources
	$(BENCH) sweep --rounds 3 --output $(RESULTS)/sweep
	$(BENCH).manual

# ONNX Runtime picks its own ISA, so this needs a CPU without AVX-512.
bench-manual-avx2: build .venv/peers
	$(BENCH) $(call networks,float32) --output $(RESULTS)/networks-float32
	$(BENCH) encoders --rounds 5 --output $(RESULTS)/encoders-avx2
	$(BENCH) $(call networks,int) --output $(RESULTS)/networks-avx2
	$(BENCH) --output $(RESULTS)/operators-avx2
	$(BENCH).manual

bench-manual-xeon: build .venv/peers
	$(BENCH) $(call networks,) --output $(RESULTS)/networks-xeon
	$(BENCH) $(networks_at_batch_8) --output $(RESULTS)/networks-xeon-batch-8
	$(BENCH) encoders --rounds 5 --output $(RESULTS)/encoders-xeon
	$(BENCH) sweep --rounds 3 --output $(RESULTS)/sweep-xeon
	$(BENCH).manual

fuzz: build
	$(BIN)/python tests/fuzz.py $(ARGS)

fuzz-models: build
	$(BIN)/python tests/graph_fuzz.py $(ARGS)

fuzz-in-place: build
	$(BIN)/python tests/in_place_fuzz.py $(ARGS)

# PyTorch brings these libraries.
wheel: .venv/ready
	rm -rf build/wheel
	$(BIN)/python -m build --no-isolation --wheel --outdir build/wheel
	$(BIN)/auditwheel repair $(patsubst %,--exclude %,libtorch_cpu.so libc10.so) -w dist build/wheel/*.whl

SANITIZE := -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED := build/sanitize
KERNEL_TESTS := $(patsubst %,tests/test_%.py,properties errors pool matmul three_body programs fuzz)

# Python itself is not instrumented, so the runtimes are preloaded, and its leaks are not ours.
sanitize: .venv/ready
	TORCH_EXT_BUILD_DIR=$(SANITIZED) TORCH_EXT_CXXFLAGS="$(SANITIZE)" \
	  $(BIN)/python setup.py --quiet build --build-lib $(SANITIZED)/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so.6)" \
	  ASAN_OPTIONS=detect_leaks=0 TORCH_EXT_RECYCLE=0 \
	  $(BIN)/pytest --capture=sys -o pythonpath="$(SANITIZED)/lib tests" $(KERNEL_TESTS) $(ARGS)

sanitize-quick: .venv/ready
	TORCH_EXT_CXXFLAGS="$(SANITIZE)" $(BIN)/python -m tests.core.run native
	$(BIN)/python -m tests.core.run threads

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py

format: .venv/ready
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)
