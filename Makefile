PYTHON ?= python3
ETCD_VERSION ?= 3.6
PYTEST_ARGS ?=
# Most tests wait for elections and timeouts, so more of them run at once than there are cores.
WORKERS ?= 4
export ETCD_VERSION

BIN := .venv/bin
PROTOS := etcd_retry_proxy/_wire/etcd etcd_retry_proxy/_gateway/api
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos $(PROTOS:%=protos/%.proto)

# The package as `pip install .` leaves it. The editable install in .venv is never compiled.
COMPILED := PYTHONPATH='$(CURDIR)/build/compiled'
# A worker takes one file at a time, so a module's servers start once, and no worker is left with a long queue.
PYTEST_COMPILED := $(COMPILED) $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder -m 'not interpreted'
BENCHMARKS ?= throughput call_cost top_cost footprint bounds overload cold_start watch_streams watch_recovery reaction \
	apiserver_mix apiserver_faults restarts planned_work streamed_list

.PHONY: check test test-long bench soak fuzz test-matrix test-kubernetes test-balancers test-node test-dist dist lint tools demo protos

check: lint
	$(BIN)/pytest -n auto --maxprocesses $(WORKERS) tests/unit tests/simulation $(PYTEST_ARGS)

test: tools lint build/compiled
	$(BIN)/pytest -n $(WORKERS) -m interpreted tests/unit tests/simulation
	$(PYTEST_COMPILED) -m 'not interpreted and not long' $(PYTEST_ARGS)

test-long: tools build/compiled
	$(PYTEST_COMPILED) -m long $(PYTEST_ARGS)

# Every etcd release, or those in VERSIONS='3.4 3.7'.
# Only tests/etcd uses the etcd that ETCD_VERSION names, apart from the tests of kube-apiserver.
test-matrix: build/compiled
	set -e; for version in $(or $(VERSIONS),3.4 3.5 3.6 3.7); do \
		export ETCD_VERSION=$$version; \
		$(BIN)/python -m tools.toolchain; \
		$(PYTEST_COMPILED) tests/etcd --ignore tests/etcd/test_install.py $(PYTEST_ARGS); \
	done
	$(if $(filter 3.7,$(or $(VERSIONS),3.7)),$(MAKE) test-kubernetes)

# The newest Kubernetes, on the etcd that its kubeadm installs. The first run compiles it, in 15 minutes.
test-kubernetes: export KUBERNETES_VERSION = 1.37
test-kubernetes: export override ETCD_VERSION = 3.7
test-kubernetes: build/compiled
	$(BIN)/python -m tools.toolchain
	$(BIN)/python -m tools.toolchain kube-apiserver kubeadm
	$(COMPILED) $(BIN)/pytest tests/kubernetes/newest $(PYTEST_ARGS)
	$(PYTEST_COMPILED) tests/kubernetes/test_apiserver*.py \
		tests/kubernetes/deploy/test_kubeadm_patches.py tests/kubernetes/deploy/test_running_pod.py $(PYTEST_ARGS)

# Needs HAProxy and nginx: apt-get install haproxy nginx-light. pyproject.toml keeps these out of other runs.
test-balancers: build/compiled
	$(PYTEST_COMPILED) tests/balancers $(PYTEST_ARGS)

# The image under a real kubelet. Each node has its own namespaces and a closed network, and leaves only images and
# a root file system in the toolchain's cache.
# Needs root and debootstrap. pyproject.toml keeps these tests out of every other run.
test-node: .venv/.dev
	$(BIN)/python -m tests.node.images
	$(BIN)/pytest tests/node --timeout 900 $(PYTEST_ARGS)

# It builds a release and images. pyproject.toml keeps these tests out of every other run.
test-dist: .venv/.dev
	$(BIN)/pytest tests/release $(PYTEST_ARGS)

dist: .venv/.dev
	$(BIN)/python -m tools.dist $(if $(UPGRADE),--upgrade)

bench: tools build/compiled
	set -e; for name in $(BENCHMARKS); do $(COMPILED) $(BIN)/python -m bench.$$name $(BENCH_ARGS); done

soak: build/compiled
	$(COMPILED) $(BIN)/python -m tests.etcd.linearizability.soak --duration '$(or $(DURATION),30m)'

# The fuzzer sees the coverage of interpreted code only. The compiled code then gets all that it found.
fuzz: .venv/.fuzz build/compiled
	$(BIN)/python -m tests.fuzz --duration '$(or $(DURATION),20m)'
	$(COMPILED) $(BIN)/python -m tests.fuzz --replay .fuzz/corpus

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && $(PROTOC) --python_out="$$out" --pyi_out="$$out" && \
	for file in $(PROTOS:%=%_pb2.py) $(PROTOS:%=%_pb2.pyi); do \
		cmp "$$out/$$file" proxy/$$file \
			|| { echo "$$file is out of date; run 'make protos'"; exit 1; }; \
	done

tools: .venv/.dev
	$(BIN)/python -m tools.toolchain

# conda-forge's etcd, which the command would fetch by itself, is the old 3.4.
demo: .venv/.demo
	etcd=$$($(BIN)/python -m tools.toolchain etcd) && $(BIN)/etcd-retry-proxy demo --etcd "$$etcd"

protos: .venv/.dev
	$(PROTOC) --python_out=proxy --pyi_out=proxy

# This takes a minute after each edit. MYPYC_OPT_LEVEL=0 halves that, and makes slower code.
build/compiled: hatch_build.py pyproject.toml $(shell find proxy -name '*.py') | .venv/.dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ .
	@ls $@/etcd_retry_proxy/*.so >/dev/null 2>&1 || { rm -r $@; \
		echo "The call path was not compiled. That needs gcc and Python's headers; 'make dist' shows the cause."; \
		exit 1; }

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.dev .venv/.demo .venv/.fuzz: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
