# Each target sets up what it needs in .venv, which also sees a PyTorch that is already installed.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
EXECUTORS ?= native python
CORE = src/stridewise/runtime/native/csrc

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/python -m stridewise demo

test: $(VENV)/.test
	for executor in $(EXECUTORS); do \
		$(VENV)/bin/python -m pytest -n $(WORKERS) --dist loadgroup --executor $$executor $(ARGS) || exit; \
	done

lint: $(VENV)/.dev
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run --Werror $(CORE)/*
	$(VENV)/bin/clang-tidy --quiet $(CORE)/core.cpp -- -Wall -Wextra \
		$$($(VENV)/bin/python -c "from stridewise.runtime.native import build; print(*build.flags())")

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv --system-site-packages $(VENV)

# With no PyTorch of the user's, take the newest. Triton comes with it.
$(VENV)/.torch: | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -c "import torch, triton" 2>/dev/null || \
		$(VENV)/bin/python -m pip install --quiet "torch>=2.9"
	$(VENV)/bin/python -c "import torch; print('torch==' + torch.__version__.split('+')[0])" > $@.new
	mv $@.new $@

$(VENV)/.demo: pyproject.toml $(VENV)/.torch
	$(VENV)/bin/python -m pip install --quiet -c $(VENV)/.torch -e .
	touch $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(VENV)/bin/python -m pip install --quiet -c $(VENV)/.torch -e ".[$*]"
	touch $@
