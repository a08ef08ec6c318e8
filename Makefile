PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/ready

.PHONY: demo quick test lint docs launchers fresh-install field pairs corpus mutants outcomes harmless bench gpu versions

# torch comes first, so that the version which the tests are written for is the one that stays.
$(READY): pyproject.toml setup.py
	@echo "--- 1/3: making a virtual environment in $(VENV), which later runs reuse"
	@$(PYTHON) -m venv "$(VENV)"
	@echo "--- 2/3: installing torch 2.13.0; with CUDA's libraries that is gigabytes, and takes minutes"
	@"$(BIN)/pip" install --quiet torch==2.13.0
	@echo "--- 3/3: installing safegrad and the tools for its tests"
	@"$(BIN)/pip" install --quiet --editable ".[dev]"
	@touch "$@"

demo: $(READY)
	@rm -rf build/demo && mkdir -p build/demo && cp examples/inplace/train.py build/demo/
	@echo "--- a copy of examples/inplace/train.py crashes"
	@cd build/demo && "$(BIN)/python" train.py 2>&1 | tail -n 1
	@echo "--- safegrad fix ."
	@cd build/demo && "$(BIN)/safegrad" fix . --python "$(BIN)/python"
	@diff -u examples/inplace/train.py build/demo/train.py || true
	@echo "--- the program runs"
	@cd build/demo && "$(BIN)/python" train.py

quick: $(READY)
	"$(BIN)/pytest" --numprocesses logical --maxprocesses 4 tests/unit

test: $(READY)
	"$(BIN)/pytest" --numprocesses logical --maxprocesses 4 -m "not launcher and not outcomes"

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/pyright" --pythonpath "$(BIN)/python"

docs: $(READY)
	"$(BIN)/python" -c "from safegrad.cli.output.text import rules_page; print(rules_page(), end='')" > docs/rules.md

launchers: $(READY)
	"$(BIN)/pip" install --quiet torch==2.13.0 --editable ".[launchers]"
	"$(BIN)/pytest" -m launcher

fresh-install:
	$(PYTHON) bench/fresh_install.py

field: $(READY)
	"$(BIN)/python" bench/field/measure.py

pairs: $(READY)
	"$(BIN)/python" bench/pairs/measure.py

corpus: $(READY)
	"$(BIN)/python" bench/corpus.py

mutants: $(READY)
	"$(BIN)/python" bench/mutants.py

outcomes: $(READY)
	"$(BIN)/pytest" --numprocesses logical --maxprocesses 4 -m outcomes

harmless: $(READY)
	"$(BIN)/python" bench/harmless.py

bench: $(READY)
	"$(BIN)/python" bench/fix_cost.py
	"$(BIN)/python" bench/compare_cost.py
	"$(BIN)/python" bench/check_speed.py
	"$(BIN)/python" bench/observer_cost.py
	"$(BIN)/python" bench/live_cost.py
	"$(BIN)/python" bench/live_budget.py
	"$(BIN)/python" bench/live_compiled.py
	"$(BIN)/python" bench/live_accuracy.py
	"$(BIN)/python" bench/explain_accuracy.py

# A machine with a GPU has its own build of torch. `make gpu GPU_PYTHON=python` uses an interpreter that has safegrad.
gpu: $(if $(GPU_PYTHON),,$(READY))
	"$(or $(GPU_PYTHON),$(BIN)/python)" bench/gpu.py

versions: $(READY)
	"$(BIN)/python" bench/versions.py
