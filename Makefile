# Each target sets up what it needs. See BUILD.md for PYTHON, VENV and JAX_VERSION.
RUN := sh scripts/run.sh

.PHONY: demo test test-all lint docs distilgpt2 finetune generate t5 train pretrain custom_mask score_mods check bench tune

demo:
	@$(RUN) base examples/demo.py

test:
	@$(RUN) test -m pytest -n auto --maxprocesses 4 --quick $(ARGS)

test-all:
	@$(RUN) test -m pytest -n auto --maxprocesses 4 $(ARGS)

lint:
	@$(RUN) lint -m ruff check .
	@$(RUN) lint -m ruff format --check .
	@$(RUN) lint -m mypy

docs:
	@$(RUN) docs -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs . build/manual
	@echo "Open build/manual/docs/index.html"

distilgpt2 finetune generate t5 train pretrain:
	@$(RUN) examples examples/$@.py $(ARGS)

custom_mask score_mods:
	@$(RUN) base examples/$@.py

check bench tune:
	@$(RUN) base -m cubek_jax $@ $(ARGS)
