# Open MPI refuses root, and more ranks than cores, unless told otherwise.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe

.PHONY: setup demo check test test-all test-slow test-mpich test-torch test-torch-slow test-newest test-nccl test-nccl-slow test-horovod-nccl test-dumps test-stacks test-schedulers lint bench bench-unattended soak soak-torch soak-nccl

# Most jobs only wait for a limit to pass, so more of them run side by side than there are cores.
WORKERS ?= 3

setup: .venv/.ready

.venv/.ready: tools/setup-venv tools/requirements.txt tools/requirements-dev.txt tools/requirements-check.txt setup.cfg
	@tools/setup-venv
	@touch $@

# The job is meant to fail, with status 75.
demo: setup
	@TF_CPP_MIN_LOG_LEVEL=3 HOROVOD_LOG_LEVEL=error HVDSAFE_TIMEOUT=10s \
		PATH="$(CURDIR)/.venv/bin:$$PATH" mpirun -np 3 --bind-to none python examples/train_text.py --hang-rank 1; \
		status=$$?; echo "The job ended by itself with status $$status."; test $$status -eq 75

.venv-check/.ready: tools/requirements-check.txt setup.cfg
	$(or $(PYTHON),python3) -m venv .venv-check
	.venv-check/bin/pip install --quiet -r tools/requirements-check.txt --editable .
	@touch $@

lint: .venv-check/.ready
	.venv-check/bin/ruff check .
	.venv-check/bin/ruff format --check .
	.venv-check/bin/mypy

check: lint
	.venv-check/bin/pytest -n 2 tests/unit

test: setup
	.venv/bin/pytest -n $(WORKERS) -m "not slow" tests/jobs tests/stacks/test_returnn.py tests/stacks/test_keras.py tests/unit tests/dumps

test-all: export RESCUE_TRIALS := 8
test-all: lint test test-slow test-mpich test-torch test-torch-slow test-newest test-nccl test-nccl-slow test-horovod-nccl test-dumps test-stacks

test-slow: setup
	.venv/bin/pytest -m slow tests/jobs tests/stacks/test_returnn.py tests/stacks/test_keras.py

.venv-mpich/.ready: setup.cfg
	@command -v micromamba >/dev/null || { echo "make test-mpich needs micromamba on PATH." >&2; exit 1; }
	rm -rf .venv-mpich
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-mpich --channel conda-forge \
		python=3.9 'horovod=0.28.1=cpu*' tensorflow-cpu=2.15 'pytorch=2.1.*=cpu*' mpich mpi4py pip
	.venv-mpich/bin/pip install --quiet --editable . pytest pytest-xdist hypothesis nvidia-cuda-runtime==13.5.76 nvidia-nvml-dev==13.5.79
	@touch $@

test-mpich: .venv-mpich/.ready
	.venv-mpich/bin/python -m pytest -m "portable and not slow"

.venv-torch/.ready: setup.cfg tools/requirements-torch.txt
	$(or $(PYTHON),python3) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --editable . -r tools/requirements-torch.txt
	@touch $@

test-torch: .venv-torch/.ready
	.venv-torch/bin/python -m pytest -n 2 tests/torchrun -m portable

test-torch-slow: .venv-torch/.ready .venv-mpich/.ready
	.venv-torch/bin/python -m pytest tests/torchrun -m "not portable"
	.venv-mpich/bin/python -m pytest tests/torchrun

NEWEST_STACKS := newest free-threaded

$(NEWEST_STACKS:%=.venv-%/.ready): .venv-%/.ready: tools/setup-newest tools/stacks/%.txt setup.cfg
	tools/setup-newest $*
	@touch $@

test-newest: $(NEWEST_STACKS:%=.venv-%/.ready)
	.venv-newest/bin/python -m pytest -n 2 tests/unit tests/torchrun -m "not slow"
	.venv-free-threaded/bin/python -m pytest -n 2 tests/torchrun -m portable

CUDA_STACKS := cuda cuda-2.14 cuda-2.7

$(CUDA_STACKS:%=.venv-%/.ready): .venv-%/.ready: tools/setup-cuda tools/stacks/%.txt setup.cfg
	tools/setup-cuda $*
	@touch $@

# One job at a time: ranks that wait for a GPU spin.
test-nccl: .venv-cuda/.ready
	.venv-cuda/bin/python -m pytest tests/gpu tests/nccl/test_pytorch.py -m "not slow"

test-nccl-slow: $(CUDA_STACKS:%=.venv-%/.ready)
	.venv-cuda/bin/python -m pytest tests/nccl/test_pytorch.py -m slow
	.venv-cuda-2.14/bin/python -m pytest tests/nccl/test_pytorch.py
	.venv-cuda-2.7/bin/python -m pytest tests/nccl/test_pytorch.py

.venv-horovod-nccl/.ready: tools/setup-horovod-nccl tools/stacks/horovod-nccl.txt setup.cfg
	tools/setup-horovod-nccl
	@touch $@

test-horovod-nccl: .venv-horovod-nccl/.ready
	.venv-horovod-nccl/bin/python -m pytest tests/nccl/test_horovod.py

.venv-cuda-gdb/.ready:
	@command -v micromamba >/dev/null || { echo "make test-dumps needs micromamba on PATH." >&2; exit 1; }
	rm -rf .venv-cuda-gdb
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-cuda-gdb --channel conda-forge cuda-gdb=12.9
	@touch $@

test-dumps: setup .venv-cuda-gdb/.ready
	PATH="$$PATH:$(CURDIR)/.venv-cuda-gdb/bin" .venv/bin/pytest tests/dumps -k cuda_gdb

STACKS := tf1 tf2 latest
.PRECIOUS: .venv-%/.stack

.venv-%/.stack: tools/setup-stack tools/stacks/%.txt
	tools/setup-stack $*
	@touch $@

$(STACKS:%=.venv-%/.ready): .venv-%/.ready: .venv-%/.stack setup.cfg $(shell find hvdsafe -name '*.py')
	tools/install-wheel .venv-$*
	@touch $@

test-stacks: $(STACKS:%=test-stack-%) test-stack-slow-tf1 test-stack-slow-latest

test-stack-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest -n 2 tests/stacks -m "not slow"

test-stack-slow-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest tests/stacks -m slow

.venv-schedulers/.ready: tools/setup-schedulers
	tools/setup-schedulers
	@touch $@

test-schedulers: setup .venv-torch/.ready .venv-schedulers/.ready
	.venv/bin/pytest tests/schedulers
	.venv-torch/bin/python -m pytest tests/schedulers/test_torchrun.py tests/schedulers/test_kubernetes.py

.venv-peer/.ready:
	@command -v micromamba >/dev/null || { echo "make bench needs micromamba on PATH." >&2; exit 1; }
	rm -rf .venv-peer
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-peer --channel conda-forge python=3.12 pytorch-cpu pip
	.venv-peer/bin/pip install --quiet defusedxml grpcio httpx numpy nvidia-ml-py packaging protobuf psutil pyyaml
	@# Its wheels ask for glibc 2.39, which only native parts that the heartbeat does not load need.
	.venv-peer/bin/pip install --quiet --no-deps --platform manylinux_2_39_$$(uname -m) \
		--target .venv-peer/lib/python3.12/site-packages nvidia-resiliency-ext==0.7.1
	@touch $@

bench: setup .venv-peer/.ready .venv-mpich/.ready .venv-torch/.ready .venv-cuda/.ready
	.venv/bin/python -m benchmarks.run

bench-unattended: setup .venv-latest/.ready
	.venv/bin/python -m benchmarks.slow_rank
	.venv/bin/python -m benchmarks.night
	.venv/bin/python -m benchmarks.history

soak: setup
	.venv/bin/python -m benchmarks.soak

soak-torch: .venv-torch/.ready
	.venv-torch/bin/python -m benchmarks.soak 100

soak-nccl: .venv-cuda/.ready
	.venv-cuda/bin/python -m benchmarks.soak_nccl
