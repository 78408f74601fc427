PYTHON ?= $$(scripts/find-python)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test lint pin

install: $(READY)

$(READY): pyproject.toml requirements/runtime.txt requirements/dev.txt
	python=$(PYTHON) && "$$python" -m venv .venv
	$(BIN)/pip install --quiet -r requirements/runtime.txt -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	@$(BIN)/stepguard demo

test: $(READY)
	$(BIN)/pytest --numprocesses auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv.
PIN := uv pip compile --quiet --universal --python-version 3.12 --no-header --no-annotate
pin:
	$(PIN) pyproject.toml --all-extras -o requirements/runtime.txt
	$(PIN) requirements/dev.in -o requirements/dev.txt
