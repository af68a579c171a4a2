# SGLang pins its own torch and transformers, so it gets an environment of its own.
SGLANG_VENV ?= .venv-sglang
SGLANG_VERSION ?= 1.0.1
SGLANG_PIP := $(SGLANG_VENV)/bin/pip install -q
# What SGLang imports without a GPU. Its kernels are left out.
SGLANG_CPU := aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 compressed-tensors==0.18.0 distro easydict einops fastapi gguf \
	interegular jsonschema meteorjson msgspec nvidia-ml-py openai==2.8.0 openai-harmony==0.0.4 partial-json-parser \
	prometheus-client protobuf pybase64 python-multipart pyzmq scipy sentencepiece setproctitle soundfile tiktoken \
	torchvision transformers==5.19.0 uvicorn uvloop xgrammar==0.2.9 xxhash zstandard

.PHONY: test-sglang

test-sglang: $(SGLANG_VENV)/.ready
	$(SGLANG_VENV)/bin/pytest tests/serve/test_sglang.py tests/serve/test_sglang_gpu.py $(PYTEST_FLAGS)

$(SGLANG_VENV)/.ready: pyproject.toml serve/sglang.mk
	$(PYTHON) -m venv $(SGLANG_VENV)
	if nvidia-smi > /dev/null 2>&1; then \
		$(SGLANG_PIP) sglang==$(SGLANG_VERSION) pytest --editable .; \
	else \
		$(SGLANG_PIP) $(SGLANG_CPU) pytest --editable . && $(SGLANG_PIP) --no-deps sglang==$(SGLANG_VERSION); \
	fi
	touch $@
