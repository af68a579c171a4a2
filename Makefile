PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
