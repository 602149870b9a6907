BIN := .venv/bin
UV := $(shell command -v uv 2>/dev/null || echo .tools/bin/uv)

.PHONY: demo serve test quick-test lint wheel reference bench

demo: .venv/.ready
	$(BIN)/bayestrees demo --out out/demo

serve: .venv/.ready
	$(BIN)/python -m bayestrees.service.demo out/serve
	$(BIN)/bayestrees serve out/serve/gate.bart --queue out/serve/review.db --id deploy \
		--question "Should it roll back?"

test: .venv/.ready
	$(BIN)/pytest -q -n 2 --dist loadfile

quick-test: .venv/.ready
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs the built wheel by itself and runs the demo outside the checkout.
wheel: .venv/.ready
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(UV) build -q --wheel --python $(BIN)/python -o "$$scratch" && \
	$(UV) venv -q --python $(BIN)/python "$$scratch/env" && \
	$(UV) pip install -q --python "$$scratch/env" -c constraints.txt "$$scratch"/*.whl && \
	(cd "$$scratch" && env/bin/bayestrees demo --out demo && test -s demo/report.html)

reference: .venv/.ready
	$(BIN)/python docs/make_reference.py

bench: .venv/.ready
	$(UV) pip install -q --python .venv -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks

# uv finds or fetches Python 3.14, whichever one python3 is.
.venv/.ready: pyproject.toml constraints.txt | $(UV)
	test -d .venv || $(UV) venv -q --python 3.14 .venv
	$(UV) pip install -q --compile-bytecode --python .venv -c constraints.txt -e ".[dev]"
	touch $@

.tools/bin/uv:
	PYENV_VERSION=$$(cd / && pyenv version-name 2>/dev/null) python3 -m venv .tools
	.tools/bin/pip install -q uv
