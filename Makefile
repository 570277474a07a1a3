PYTHON ?= python3
BIN := .venv/bin
# Other people's frameworks run with no network but loopback, since some call out by default.
OFFLINE := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) sh -c 'ip link set lo up; exec "$$@"' sh
FUZZ_SECONDS ?= 60

.PHONY: setup demo test lint benchmark benchmark-scale interop interop-frameworks interop-formats fixtures fuzz peers stacks \
  gpu gpu-rehearsal gpu-wheels install-check

setup: .venv/installed

# torch goes first, so that the rest is resolved around the pinned build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch torchvision
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/fmtbench run --transform train

test: setup
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/pytest benchmarks --timeout 0 -m 'not scale'

benchmark-scale: setup
	$(BIN)/pytest benchmarks --timeout 0 -m scale

fuzz: setup
	$(BIN)/pip install --quiet atheris
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && \
	for target in records protobuf tar lmdb pickle mindrecord list annotations; do \
	  TMPDIR=$$scratch $(BIN)/python tests/fuzz.py $$target -max_total_time=$(FUZZ_SECONDS) \
	    -timeout=10 -rss_limit_mb=2048 -malloc_limit_mb=512 -verbosity=0 -print_final_stats=1 || exit 1; \
	done && \
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$$scratch $(BIN)/python tests/jpegs.py 1000000

# Their pins conflict with ours and with each other's, so each has an environment of its own.
NEEDS_tensorflow := tensorflow-cpu==2.22.0 pyarrow pytest pytest-timeout hypothesis --editable .
NEEDS_mindspore := mindspore==2.10.0 pyarrow pytest pytest-timeout hypothesis --editable .
NEEDS_ffcv := ffcv==1.0.2 pillow
NEEDS_turboloader := turboloader==2.39.0 pillow
NEEDS_dali := nvidia-dali-cuda120 pillow
NEEDS_streaming := torchvision==0.29.1 litdata==0.2.76 mosaicml-streaming==0.13.0 pylance
NEEDS_frameworks := torchvision==0.29.1 lightning==2.6.6 accelerate==1.16.0 timm==1.0.32 \
  albumentations==2.0.8 pycocotools==2.0.11 datasets==5.2.0 transformers==5.27.1 \
  pytest pytest-benchmark pytest-timeout hypothesis --editable .
# torchvision does not import beside the CPU build of torch that the other environments use.
TORCH_streaming := 2.14.1
TORCH_frameworks := 2.14.1

.venvs/%/installed:
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/pip install --quiet torch==$(or $(TORCH_$*),2.13.0)
	.venvs/$*/bin/pip install --quiet $(NEEDS_$*)
	touch $@

interop: interop-frameworks interop-formats

interop-frameworks: .venvs/frameworks/installed
	NO_ALBUMENTATIONS_UPDATE=1 $(OFFLINE) .venvs/frameworks/bin/pytest interop/test_albumentations.py \
	  interop/test_boxes.py interop/test_datasets.py \
	  interop/test_frameworks.py interop/test_run_dataset.py tests/test_docs.py::test_python_examples

interop-formats: .venvs/tensorflow/installed .venvs/mindspore/installed
	$(OFFLINE) .venvs/tensorflow/bin/pytest interop/test_tensorflow.py
	$(OFFLINE) .venvs/tensorflow/bin/pytest tests/formats/test_conformance.py tests/formats/test_foreign.py \
	  tests/test_corpus.py tests/test_docs.py -k 'tfrecord or tensorflow'
	$(OFFLINE) .venvs/mindspore/bin/pytest interop/test_mindspore.py
	$(OFFLINE) .venvs/mindspore/bin/pytest tests/formats/test_conformance.py tests/formats/test_foreign.py \
	  tests/test_corpus.py tests/test_docs.py -k 'mindrecord or mindspore'

# The files in tests/fixtures that the real frameworks write.
fixtures: .venvs/tensorflow/installed .venvs/mindspore/installed
	$(OFFLINE) .venvs/tensorflow/bin/python interop/make_tensorflow_fixture.py
	$(OFFLINE) .venvs/mindspore/bin/python interop/make_mindspore_fixture.py

peers: setup $(foreach peer,ffcv turboloader dali streaming,.venvs/$(peer)/installed)
	$(BIN)/python benchmarks/compare_peers.py

stacks: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/compare_stacks.py

# For a bare machine with a GPU, so these use its own Python and not .venv.
GPU_OPTIONS = $(PARTS) $(if $(PHOTOGRAPHS),--photographs "$(PHOTOGRAPHS)")
gpu:
	PYTHONPATH=benchmarks $(PYTHON) -m gpu $(GPU_OPTIONS)

gpu-rehearsal:
	PYTHONPATH=benchmarks $(OFFLINE) $(PYTHON) -m gpu --rehearse $(GPU_OPTIONS)

gpu-wheels: setup
	rm -rf .gpu-wheels/*.whl .gpu-wheels/photographs
	$(BIN)/python benchmarks/photographs.py .gpu-wheels/photographs 180
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
	  $(foreach glibc,_2_28 _2_27 _2_17 2014,--platform manylinux$(glibc)_x86_64) \
	  --constraint constraints.txt --requirement benchmarks/gpu/wheels.txt --dest .gpu-wheels
	@size=$$(du -sm .gpu-wheels | cut -f1); echo ".gpu-wheels has $$size MiB, of at most 55."; [ $$size -le 55 ]

install-check: setup
	tests/install_check.sh $(BIN)/python

# The puzzle is about Python 2's pickles, so it is also timed there.
.venvs/python2/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venvs/python2 --channel conda-forge python=2.7 numpy pillow

report-puzzle: .venvs/python2/bin/python

# report-demo, report-puzzle, report-training and report-scale each write their folder of reports/.
report-%: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/report_$*.py
