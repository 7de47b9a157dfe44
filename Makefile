PYTHON ?= python3
# uv is faster, but does not read pip's settings.
INSTALLER ?= pip
# The number of test processes. With 0, the tests run in pytest's own.
WORKERS ?= 2
BIN := .venv/bin
# Servers start many processes, and each would otherwise compile its imports again.
# The workers share the cores, so a thread of torch's that spins may keep the one that it waits for from running.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest \
	--numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
# What the back end can change. tests/engine/kernels/test_kernels.py covers every back end by itself.
ENGINE_TESTS := tests/engine -m 'not real_weights' \
	-k 'not (follow_the_target or test_controller or test_selection or test_remote or test_kernels or test_tensor_parallel or test_long_context)'

.PHONY: install programs serve test test-full test-clients test-cluster check dashboards gpu-check

install:
	@$(PYTHON) -m scripts.environment project $(INSTALLER)

programs:
	@$(PYTHON) -m scripts.environment scripts
	@$(BIN)/python -m scripts.programs

serve: install
	exec $(BIN)/outrider serve $(ARGS)

test: install programs
	$(PYTEST) $(ARGS)

test-full: install programs
	$(PYTEST) -m '' $(ARGS)
	for backend in $$($(BIN)/python -m tests.backends); do OUTRIDER_KERNELS=$$backend $(PYTEST) $(ENGINE_TESTS) || exit; done

# The clients run in a network namespace that has only loopback. With CI=true, one that is not installed fails.
test-clients: install
	@$(BIN)/python -m scripts.programs litellm npm-clients
	CI=true OMP_NUM_THREADS=1 unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest tests/clients/test_sdks.py tests/clients/heavy.py $(ARGS)

# Everything runs in namespaces of its own, with no route out, and ends with pytest.
test-cluster: install programs
	@$(BIN)/python -m scripts.programs kuberay node-tools
	CI=true unshare --map-root-user --net --mount --pid --kill-child --mount-proc \
		$(BIN)/pytest -v -x -o faulthandler_timeout=0 -W error::pytest.PytestUnhandledThreadExceptionWarning \
		$(addprefix tests/kubernetes/,fresh_install.py upgrades.py https.py) $(ARGS)

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboards: install
	$(BIN)/python dashboards/build.py

# It installs nothing: PYTHON needs torch, triton, transformers and pytest. A part that fails does not stop the others.
gpu-check:
	status=0; for part in benchmarks/gpu_steps.py benchmarks/gpu_swap.py '-m pytest -q -m= $(ARGS) tests/gpu' benchmarks/gpu.py; do \
		PYTHONPATH=engine:online_learning $(PYTHON) -u $$part || status=1; \
	done; exit $$status
