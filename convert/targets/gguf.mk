# The tests that run llama.cpp, which `make test` skips unless its programs are on the PATH.
LLAMA_CPP ?= $(VENV)/llama.cpp
CONDA ?= micromamba

.PHONY: test-gguf

test-gguf: $(VENV)/installed $(LLAMA_CPP)/bin/llama-server
	PATH="$$PATH:$(abspath $(LLAMA_CPP))/bin" $(PYTEST) -m "" tests/convert/test_gguf.py

$(LLAMA_CPP)/bin/llama-server:
	$(CONDA) create --yes --prefix $(abspath $(LLAMA_CPP)) --override-channels --channel conda-forge "llama.cpp=*=cpu*"
