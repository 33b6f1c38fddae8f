# Each target sets up its own virtual environment, and needs only Python 3.11 or later.
PYTHON ?= python3
# The tests spend their time compiling. This spares LLVM's optimizations, and none of XLA's own.
# It also compiles each program on one thread, since every core has a worker.
QUICK = XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
PYTEST = -m pytest -n auto --maxprocesses 8 --dist worksteal
# Ray looks outside the machine unless it is stopped. Benchmarks leave it out if this is empty.
LOOPBACK = .ci/loopback
PORTABLE = -m portable $(ARGS)

.PHONY: demo test test-all test-oldest test-colab test-newest test-adapters test-ray notebooks
.PHONY: lint bench bench-memory accelerator h100 tpu api

demo: .venv-demo/ready
	.venv-demo/bin/python examples/dqn.py $(ARGS)

test: .venv-test/ready
	$(QUICK) .venv-test/bin/python $(PYTEST) $(ARGS)

# Adds the slow tests, which are further combinations of storage, sampler and transformation.
test-all: .venv-test/ready
	$(QUICK) .venv-test/bin/python $(PYTEST) -m "not notebooks and not adapters and not ray" $(ARGS)

# The other stacks run the tests marked portable; ARGS can choose others with -m.
test-oldest test-colab: test-%: .venv-%/ready
	$(QUICK) .venv-$*/bin/python $(PYTEST) $(PORTABLE)

# Without gymnax, which caps JAX. The newest JAX may need a newer PYTHON.
test-newest: .venv-newest/ready
	.venv-newest/bin/python -m pip install -q --upgrade jax jaxlib flax
	.venv-newest/bin/python -c "import sys, jax; print(sys.version, 'JAX', jax.__version__)"
	$(QUICK) .venv-newest/bin/python $(PYTEST) $(PORTABLE)

test-adapters: .venv-adapters/ready
	.venv-adapters/bin/python -m pytest -m adapters tests/test_adapters.py

test-ray: .venv-ray/ready
	$(QUICK) $(LOOPBACK) .venv-ray/bin/python -m pytest -m ray tests/actors $(ARGS)

notebooks: .venv-colab/ready
	.venv-colab/bin/python $(PYTEST) -m notebooks tests/test_notebooks.py

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

bench: .venv-bench/ready
	$(LOOPBACK) .venv-bench/bin/python -m benchmarks.speed $(ARGS)

bench-memory: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.footprint.memory atari
	.venv-bench/bin/python -m benchmarks.footprint.memory checkpoint
	.venv-bench/bin/python -m benchmarks.footprint.held_rows
	.venv-bench/bin/python -m benchmarks.footprint.data
	.venv-bench/bin/python -m benchmarks.footprint.mapped
	.venv-bench/bin/python -m benchmarks.footprint.soak
	.venv-bench/bin/python -m benchmarks.footprint.compressed breakout
	.venv-bench/bin/python -m benchmarks.speed.stalls robot
	.venv-bench/bin/python -m benchmarks.speed.stalls save

# JAX names the build to install, such as JAX="jax[cuda13]" or JAX="jax[tpu]".
accelerator: .venv-accelerator/ready
	$(if $(JAX),.venv-accelerator/bin/python -m pip install -q "$(JAX)")
	.venv-accelerator/bin/python -m benchmarks.accelerator $(ARGS)

h100: .venv-h100/ready
	.venv-h100/bin/python -m benchmarks.compilers.h100 $(ARGS)

# Compiles for a TPU without one. Its runtime would look for a cloud's metadata, so it gets no network.
tpu: .venv-tpu/ready
	unshare -rn .venv-tpu/bin/python -m benchmarks.compilers.tpu

api: .venv-test/ready
	.venv-test/bin/python docs/make_api.py

extras-demo = examples
extras-test = examples,lint,notebooks,test
extras-oldest = test
extras-colab = notebooks,test
extras-newest = test
extras-adapters = adapters
extras-ray = ray,test
extras-bench = bench,examples,ray
extras-accelerator = accelerator
extras-h100 = h100
extras-tpu = tpu

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q -e ".[$(extras-$*)]"
	touch $@

# As for a user of these stacks, jaxreplay comes after the pins, and must leave them alone. The
# commands are the README's install line and, for Colab, those of the notebooks' first cell.
KEEP_JAX = $$(.venv-$*/bin/python -m pip freeze | grep -E '^jax(lib)?==')
first-cell-oldest = true
first-cell-colab = .venv-colab/bin/python -m pip install -q . gymnasium matplotlib optax seaborn \
	$(KEEP_JAX) && .venv-colab/bin/python -m pip install -q --no-deps "gymnax>=1.1"

.venv-oldest/ready .venv-colab/ready: .venv-%/ready: pyproject.toml .ci/%.txt
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/python -m pip install -q -r .ci/$*.txt
	.venv-$*/bin/python -m pip install -q . gymnasium $(KEEP_JAX)
	$(first-cell-$*)
	.venv-$*/bin/python -m pip freeze | tr _ - > .venv-$*/installed.txt
	@if grep -v '^#' .ci/$*.txt | grep -vixFf .venv-$*/installed.txt; then \
		echo "installing jaxreplay changed these pins"; exit 1; fi
	.venv-$*/bin/python -m pip install -q -c .ci/$*.txt -e ".[$(extras-$*)]"
	touch $@
