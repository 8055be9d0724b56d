PYTHON ?= python3
ETCD_VERSION ?= 3.6
PYTEST_ARGS ?=
# Most tests wait for elections and timeouts, so more of them run at once than there are cores.
WORKERS ?= 4
export ETCD_VERSION

BIN := .venv/bin
PROTOS := etcd_retry_proxy/_wire/etcd etcd_retry_proxy/_gateway/api
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos $(PROTOS:%=protos/%.proto)

.PHONY: check test bench soak fuzz test-matrix test-node dist lint tools demo protos

check: lint
	$(BIN)/pytest -n auto --maxprocesses $(WORKERS) tests/unit tests/simulation $(PYTEST_ARGS)

test: tools lint
	$(BIN)/pytest -n $(WORKERS) $(PYTEST_ARGS)

# What differs between etcd's releases shows without kube-apiserver or a fresh install.
test-matrix: .venv/.dev
	set -e; for version in $(or $(VERSIONS),3.4 3.5 3.6 3.7); do \
		export ETCD_VERSION=$$version; \
		$(BIN)/python -m tools.toolchain; \
		$(BIN)/pytest -n $(WORKERS) tests/etcd --ignore tests/etcd/test_install.py $(PYTEST_ARGS); \
	done

# Needs root and debootstrap. pyproject.toml keeps these tests out of every other run.
test-node: .venv/.dev
	$(BIN)/python -m tests.node.images
	$(BIN)/pytest tests/node --timeout 900 $(PYTEST_ARGS)

dist: .venv/.dev
	$(BIN)/python -m tools.dist $(if $(UPGRADE),--upgrade)

bench: tools
	set -e; for name in throughput call_cost footprint overload cold_start watch_streams watch_recovery \
			reaction apiserver_faults; do \
		$(BIN)/python -m bench.$$name; \
	done

soak: .venv/.dev
	$(BIN)/python -m tests.etcd.linearizability.soak --duration '$(or $(DURATION),30m)'

fuzz: .venv/.dev .venv/.fuzz
	$(BIN)/python -m tests.fuzz --duration '$(or $(DURATION),20m)'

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.dev .venv/.demo .venv/.fuzz: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
