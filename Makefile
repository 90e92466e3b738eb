# docs/development.md describes the targets, their variables and the caches.

# `installed`, as in the test image, uses the python3 on PATH as it is and sets nothing up.
GRAFT_ENVIRONMENT ?= cached

# What the user types reaches commands through the environment, where neither make nor the shell
# expands it.
TEXT := MODEL PORT ARGS VLLM KIT TARGET BASE_IMAGE IMAGE ENGINE ABSENT REGISTRY WARMED RUN_ARGS
$(foreach name,$(TEXT),$(eval override GRAFT_$(name) := $$(value $(name))))
export $(addprefix GRAFT_,$(TEXT))
unexport $(TEXT)
MAKEOVERRIDES :=

ifeq ($(GRAFT_ENVIRONMENT),cached)
PYTHON := scripts/with_vllm.sh python3
RELEASES := $(patsubst scripts/requirements/vllm-%.txt,%,$(wildcard scripts/requirements/vllm-*.txt))
else ifeq ($(GRAFT_ENVIRONMENT),installed)
PYTHON := python3
RELEASES := installed
else
$(error GRAFT_ENVIRONMENT must be `cached` or `installed`)
endif
WITH_ARGS := scripts/with_args.sh

.PHONY: help run serve test test-fast test-gpu test-all prove bench stage lint lint-build format docs image warm-image test-image images bake push

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile

run: ## Serve a model from patched vLLM, print a completion and the kit's status, and stop [MODEL= ARGS=]
	@exec $(PYTHON) -m scripts.harness.demo --model="$$GRAFT_MODEL" --port="$${GRAFT_PORT:-0}" \
		--vllm-arguments="$$GRAFT_ARGS"

serve: ## The same, and stay up on 127.0.0.1:8000 [MODEL= PORT= ARGS=]
	@exec $(PYTHON) -m scripts.harness.demo --model="$$GRAFT_MODEL" --port="$${GRAFT_PORT:-8000}" \
		--vllm-arguments="$$GRAFT_ARGS" --stay

test: ## Run the tests against real, patched vLLM [VLLM= ARGS=]
	@exec $(WITH_ARGS) $(PYTHON) -m pytest

test-fast: ## Run the tool's quick tests, without vLLM [ARGS=]
	@exec $(WITH_ARGS) scripts/with_pytest.sh python3 -m pytest tests/kit tests/cli tests/symbols \
		tests/test_layering.py tests/test_manual.py tests/install \
		--ignore=tests/install/test_transaction.py --ignore=tests/install/test_against_git.py \
		--deselect=tests/install/test_locate.py::test_pip_force_reinstall \
		--deselect=tests/install/test_left_out.py::test_each_file_of_a_random_kit

test-gpu: ## On a Hopper GPU, run the GPU's tests, then the sanitizers [VLLM= ARGS=]
	@exec $(WITH_ARGS) $(filter-out python3,$(PYTHON)) scripts/test_gpu.sh

test-all: ## Run the tests on every release, slow tests included [ARGS=]
	@failed=; for release in $(RELEASES); do \
		echo "==> vLLM $$release"; \
		GRAFT_VLLM=$$release $(WITH_ARGS) $(PYTHON) -m pytest -m '' || failed="$$failed $$release"; \
	done; \
	test -z "$$failed" || { echo "error: tests failed on vLLM$$failed" >&2; exit 1; }

prove: ## Run each change's proof on stock and on patched vLLM [VLLM= ARGS=]
	@exec $(WITH_ARGS) $(PYTHON) -m vllm_graft prove

bench: ## Run the benchmarks, on a Hopper GPU [ARGS=]
	@exec $(WITH_ARGS) $(PYTHON) -m benchmarks

stage: ## Run only the stage script, which compiles every kernel; needs no GPU [TARGET= ARGS=]
	@$(WITH_ARGS) scripts/with_vllm.sh --no-stage scripts/patch_ops.sh \
		--target "$${GRAFT_TARGET:-h100}" --absent deep_ep

lint: ## Check style, shell scripts and types
	@scripts/with_linters.sh ruff check
	@scripts/with_linters.sh ruff format --check
	@scripts/with_linters.sh shellcheck --external-sources --source-path=SCRIPTDIR \
		.ci/run $(wildcard scripts/*.sh scripts/*/*.sh)
	@scripts/with_linters.sh mypy

lint-build: ## Check the Dockerfiles, the bake file and the GitHub workflows
	@scripts/with_build_tools.sh hadolint Dockerfile examples/Dockerfile scripts/stand_in/Dockerfile
	@scripts/with_build_tools.sh scripts/with_linters.sh actionlint
	@scripts/with_build_tools.sh scripts/images.sh bake --progress=quiet --print >/dev/null

format: ## Format the Python sources and sort their imports
	@scripts/with_linters.sh ruff check --select I --fix
	@scripts/with_linters.sh ruff format

docs: ## Write the generated parts of the manual: the changes, the hooks, the tables and the charts
	@PYTHONPATH=src python3 -B -m vllm_graft.kit.catalogue >docs/changes.md
	@PYTHONPATH=src python3 -B -m scripts.hook_table
	@python3 -B -m benchmarks.serve.publish

image: ## Build the image with docker or podman [KIT= TARGET= VLLM= BASE_IMAGE= IMAGE= ENGINE= ABSENT= ARGS=]
	@$(WITH_ARGS) scripts/build_image.sh serve

warm-image: ## On a GPU, add to an image what a model compiles as it starts [MODEL= ARGS= KIT= IMAGE= WARMED= RUN_ARGS= ENGINE=]
	@$(WITH_ARGS) scripts/warm_image.sh

test-image: ## Build the image with the tests added; it runs `make test` [as for image]
	@$(WITH_ARGS) scripts/build_image.sh test

images: ## Build every target on every release, or those named [KIT= TARGET= VLLM= ENGINE= ARGS=]
	@$(WITH_ARGS) scripts/images.sh build

bake: ## The same with docker buildx bake [TARGET= VLLM= REGISTRY= ARGS=]
	@$(WITH_ARGS) scripts/images.sh bake

push: ## Publish the images that were built [REGISTRY= KIT= TARGET= VLLM= ENGINE= ARGS=]
	@$(WITH_ARGS) scripts/images.sh push
