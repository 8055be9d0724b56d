# docker build --build-arg SOURCE_COMMIT="$(git rev-parse HEAD)" --tag YOUR_REGISTRY/etcd-retry-proxy:0.2.0 .
# Pass --build-arg PYTHON_IMAGE=... to use a mirror, or to pin a digest.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
# The build fails if the call path does not compile. With `interpreted` it needs no C compiler, and a call
# takes more CPU.
ARG PROXY_CALL_PATH=compiled
RUN echo "$PROXY_CALL_PATH" | grep -qiw interpreted || command -v gcc \
    || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev) \
    || echo "No C compiler could be installed, so the call path will not compile."
COPY deploy/image/ ./
# The environment that ships has no pip of its own. --no-deps keeps out whatever is not pinned.
RUN python -m pip install --no-deps --require-hashes --requirement build-requirements.txt \
    && python -m venv --without-pip /opt/etcd-retry-proxy \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python install --no-deps --require-hashes \
        --requirement requirements.txt
COPY pyproject.toml hatch_build.py README.md ./
COPY proxy/ proxy/
ARG SOURCE_COMMIT=
RUN PROXY_CALL_PATH="${PROXY_CALL_PATH:-compiled}" python -m hatchling build --target wheel \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python install --no-deps dist/*.whl \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python check

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/etcd-retry-proxy /opt/etcd-retry-proxy
# The base image has no bytecode, and a read-only root could not keep any: each start would compile the
# standard library again while kube-apiserver waits.
RUN python -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
ENV PATH=/opt/etcd-retry-proxy/bin:$PATH
ARG SOURCE_COMMIT=
LABEL org.opencontainers.image.title=etcd-retry-proxy \
    org.opencontainers.image.version=0.2.0 \
    org.opencontainers.image.revision=$SOURCE_COMMIT
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["etcd-retry-proxy"]
CMD ["serve"]
