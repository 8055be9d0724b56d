# docker build --tag YOUR_REGISTRY/etcd-retry-proxy:0.2.0 .
# Pass --build-arg PYTHON_IMAGE=... to use a mirror, or to pin a digest.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
# Without a C compiler the image still works, at about twice the CPU for a call.
RUN command -v gcc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev) \
    || echo "No C compiler could be installed, so the call path will run interpreted."
COPY deploy/image/ ./
# The environment that ships has no pip of its own. --no-deps keeps out whatever is not pinned.
RUN python -m pip install --no-deps --requirement build-requirements.txt \
    && python -m venv --without-pip /opt/etcd-retry-proxy \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python install --no-deps --requirement requirements.txt
COPY pyproject.toml hatch_build.py README.md ./
COPY proxy/ proxy/
RUN python -m hatchling build --target wheel \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python install --no-deps dist/*.whl \
    && python -m pip --python /opt/etcd-retry-proxy/bin/python check

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/etcd-retry-proxy /opt/etcd-retry-proxy
# The base image has no bytecode, and a read-only root could not keep any: each start would compile the
# standard library again while kube-apiserver waits.
RUN python -m compileall -q -x '/(tests?|site-packages)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
ENV PATH=/opt/etcd-retry-proxy/bin:$PATH
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["etcd-retry-proxy"]
CMD ["serve"]
