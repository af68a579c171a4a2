PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
TO ?= gated
PACKAGES := $(patsubst %/__init__.py,%,$(wildcard */__init__.py))
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Something of every package, without the tests that compile, train at length or start many processes.
QUICK := common test_docs.py test_released.py serve/test_runtime.py \
	$(addprefix contracts/test_,forward.py kept_heads.py loading.py packing.py) \
	$(addprefix convert/test_,check.py checkpoint.py cli.py export.py repository.py tokenizer.py) \
	$(addprefix data/test_,chats.py data.py read.py) $(addprefix distill/test_,losses.py plan.py) \
	$(addprefix evaluate/test_,evaluate.py recall.py verdict.py) \
	$(addprefix linattn/,delta/test_delta.py exact gated/test_gated_arguments.py gated/test_gated_step.py \
		loglinear/test_loglinear_step.py mixer/test_recurrent.py)

.PHONY: test test-quick test-all test-newest lint demo

test: lint
	$(PYTEST)

test-quick: $(VENV)/installed
	$(PYTEST) $(addprefix tests/,$(QUICK))

test-all: lint
	$(PYTEST) -m ""

# The same tests on the newest transformers and Triton, which are laid over the pinned ones.
test-newest: $(VENV)/installed
	rm -rf $(VENV)/newest
	$(BIN)/pip install -q --target $(VENV)/newest transformers triton
	PYTHONPATH=$(abspath $(VENV))/newest $(PYTEST) tests/linattn tests/contracts tests/convert

# mypy and import-linter need the checkout under the package's name.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typed && ln -sfn "$(CURDIR)" $(VENV)/typed/linconvert
	cd $(VENV)/typed && PYTHONPATH=. ../bin/lint-imports --no-cache --no-logo linconvert/pyproject.toml
	cd $(VENV)/typed && MYPYPATH="$(CURDIR)/benchmarks" ../bin/mypy --config-file linconvert/pyproject.toml \
		--explicit-package-bases $(addprefix -m linconvert.,$(basename $(wildcard *.py))) $(addprefix -p linconvert.,$(PACKAGES)) \
		$(addprefix -m ,$(basename $(notdir $(filter-out %/kernels.py,$(wildcard benchmarks/*.py)))))

demo: $(VENV)/installed
	$(BIN)/linconvert convert $(MODEL) --to $(TO) --out demo/$(TO) --overwrite
	$(BIN)/linconvert chat demo/$(TO) --prompt "Who are you?"

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,quantized,tasks,tensorboard]"
	touch $@

-include serve/vllm.mk
-include serve/sglang.mk
-include convert/targets/gguf.mk
