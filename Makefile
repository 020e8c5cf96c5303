# make lab             install into .venv and open the course in JupyterLab (LAB_ARGS=--no-browser)
# make test            every test and every notebook
# make lint            ruff and mypy
# make gpu             the GPU tests, reproduce and the lessons on a CUDA device (PARTS="tests lessons-06")
# make triton          Triton, in a folder of its own, for the test that interprets lesson 16's kernels
#
# These need micromamba, and keep their environments under .envs/:
# make free-threaded   a Python without the GIL, for lesson 01
# make binder          the course as Binder runs it: binder/, one core, 1.5 GB a notebook
# make colab           the course under Colab's versions
# make next-torch      the tests on the torch release after the pinned one
#
# PYTEST_ARGS replaces what a target tests: make colab PYTEST_ARGS=notebooks/06-plus-equals.ipynb

PYTHON ?= python3
MICROMAMBA ?= micromamba
NEXT_TORCH := 2.14.1

CREATE := $(MICROMAMBA) create --yes --override-channels --channel conda-forge --prefix
# The recipe's environment comes first on PATH, as it would once activated.
INSIDE = env PATH="$(CURDIR)/.envs/$@/bin:$$PATH"

.PHONY: lab test lint gpu triton free-threaded binder colab next-torch FORCE

lab: .venv/.lab
	.venv/bin/python -m labkit lab $(LAB_ARGS)

# The tests start hundreds of processes, and each would compile labkit again if it may not cache bytecode.
test: .venv/.dev
	.venv/bin/python -m compileall -q labkit
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadgroup $(PYTEST_ARGS)

gpu: .venv/.dev
	.venv/bin/python .ci/gpu.py $(PARTS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/bin/python: FORCE
	@$(PYTHON) .ci/environment.py $(if $(filter-out file,$(origin PYTHON)),--chosen)

FORCE:

.venv/.lab: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -c constraints.txt -e ".[lab]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -c constraints.txt -e ".[lab,test,dev]"
	@touch $@ .venv/.lab

# Not in .venv, where torch would import it in every process that compiles.
triton: .envs/triton/.built

.envs/triton/.built: constraints.txt | .venv/.dev
	.venv/bin/python -m pip install --quiet --upgrade -c constraints.txt --no-deps --target $(@D) triton
	@touch $@

free-threaded: .envs/free-threaded/.built

.envs/free-threaded/.built:
	$(CREATE) "$(CURDIR)/$(@D)" python-freethreading
	@touch $@

binder: .envs/binder/.built .envs/repo2docker/.built
	.envs/repo2docker/bin/repo2docker --no-build . > .envs/repo2docker/Dockerfile
	grep -q binder/postBuild .envs/repo2docker/Dockerfile
	$(INSIDE) binder/postBuild
	$(INSIDE) taskset --cpu-list 0 binder/start python -m pytest --notebook-memory=1.5 $(or $(PYTEST_ARGS),notebooks)

.envs/binder/.built: binder/environment.yml
	$(CREATE) "$(CURDIR)/$(@D)" --file $<
	@touch $@

.envs/repo2docker/.built:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet jupyter-repo2docker
	@touch $@

# labkit is installed with no constraint, as the notebooks' set-up cell does it. The dry run then
# fails if that changed one of Colab's versions.
colab: .envs/colab/.built
	$(INSIDE) python -m pip install --quiet ".[test]"
	$(INSIDE) python -m pip install --quiet --dry-run --no-index -r .ci/colab.txt "torch==2.10.*"
	$(INSIDE) python -m pytest $(or $(PYTEST_ARGS),notebooks)

# Colab has torch 2.11. The nearest that conda-forge builds for CPUs is 2.10.
.envs/colab/.built: .ci/colab.txt
	$(CREATE) "$(CURDIR)/$(@D)" python=3.13 pytorch-cpu=2.10 numpy=2.1 pip
	$(@D)/bin/python -m pip install --quiet -r $<
	@touch $@

next-torch: .envs/next-torch/.built
	$(INSIDE) python -m pytest -m "not browser and not slow" $(PYTEST_ARGS)

.envs/next-torch/.built: pyproject.toml
	$(CREATE) "$(CURDIR)/$(@D)" python=3.13 pytorch-cpu=$(NEXT_TORCH) pip
	$(@D)/bin/python -m pip install --quiet -e ".[lab,test]"
	@touch $@
