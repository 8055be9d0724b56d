"""A node's root file system and its container images, made with no registry and kept in the cache.

`python -m tests.node.images` makes them all ahead of time.
"""

import functools
import io
import os
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from etcd_retry_proxy._lab.cache import cached, conda_program
from tools import toolchain

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
RELEASED_COMMIT = "2a061c3"
ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}

_PYTHON = "example.test/python:3.11"


class Release(NamedTuple):
    """A release of Kubernetes, and the line of etcd that its kubeadm installs."""

    version: str
    etcd: str

    @property
    def programs(self):
        return conda_program(f"kubernetes-server=={self.version}", "kubeadm").parent


PREVIOUS = Release("1.33.4", "3.5")
CURRENT = Release("1.34.3", "3.6")


class Image(NamedTuple):
    name: str
    archive: Path


def enter(empty, folders, *namespaces):
    """The start of a command that runs on a node's root. `folders` are as `enter.sh` takes them."""
    unshare = ["unshare", "--mount", "--pid", "--ipc", "--uts", *namespaces, "--fork", "--kill-child"]
    return [*unshare, "sh", HERE / "enter.sh", _node_root(), empty, *folders, "--"]


def build_all():
    for program in ("kubectl", "helm", "steady-calls"):
        toolchain.path(program)
    return [control_plane(CURRENT), control_plane(PREVIOUS), released_proxy(), proxy()]


def control_plane(release):
    """One image that stands for each that kubeadm asks for, since it holds all their programs."""
    etcd = toolchain.path(f"etcd-{release.etcd}")
    script = f"""
        image=$(buildah from {_PYTHON})
        buildah copy $image /programs/kube-apiserver /programs/kube-controller-manager \
            /programs/kube-scheduler /usr/local/bin/
        buildah copy $image /etcd/{etcd.name} /usr/local/bin/etcd
        # kubeadm runs the pause image with -v to see that the cluster can run a job.
        printf '#!/bin/sh\\n[ "$1" = -v ] || exec sleep infinity\\n' > /pause
        buildah copy --chmod 755 $image /pause /pause
        buildah config --entrypoint '["/pause"]' $image
        buildah commit $image $NAME
    """
    folders = [f"{release.programs}:/programs:ro", f"{etcd.parent}:/etcd:ro"]
    return _image("control-plane", release.version, script, folders, repr(folders).encode())


@functools.cache
def proxy():
    """The Dockerfile, built from the working tree."""
    names = [line[1:] for line in (REPOSITORY / ".dockerignore").read_text().split() if line[0] == "!"]
    files = [REPOSITORY / "Dockerfile"] + [
        file
        for name in names
        for file in sorted((REPOSITORY / name).rglob("*")) or [REPOSITORY / name]
        if file.is_file() and "__pycache__" not in file.parts
    ]
    contents = repr([(str(file.relative_to(REPOSITORY)), file.read_bytes()) for file in files])
    image = _build("current", REPOSITORY, contents.encode())
    # Each edit of the source would leave another few hundred megabytes.
    for stale in set(image.archive.parents[1].glob("node-etcd-retry-proxy-current-*/")):
        if stale != image.archive.parent:
            shutil.rmtree(stale)
    return image


def released_proxy():
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=REPOSITORY)
    with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(source, filter="data")
        return _build("released", source, RELEASED_COMMIT.encode())


def _build(tag, source, recipe):
    # By default buildah asks for higher limits than a machine may have.
    script = f"""
        buildah bud --isolation chroot --pull-never --ulimit nproc=4096:4096 --ulimit nofile=1024:1024 \
            --build-arg PYTHON_IMAGE={_PYTHON} --tag $NAME /src
    """
    return _image("etcd-retry-proxy", tag, script, [f"{source}:/src:ro"], recipe)


def _image(name, tag, script, folders, recipe):
    base = _python_image()
    reference = f"example.test/{name}:{tag}"
    script = f"buildah tag $(buildah pull -q docker-archive:/base/image.tar) {_PYTHON}\n{script}"

    def fill(folder):
        _buildah(reference, script, folder, [f"{base}:/base:ro", *folders])

    return Image(
        reference, cached(f"node-{name}-{tag}", f"{base}{script}".encode() + recipe, fill) / "image.tar"
    )


def _python_image():
    """Debian's Python, in place of the Dockerfile's base image, which only a registry has."""
    root = _debian("python", "bookworm", "python3,python3-dev,python3-venv,python3-pip,ca-certificates")
    trusted = Path(ssl.get_default_verify_paths().cafile or root / "etc/ssl/certs/ca-certificates.crt")
    script = f"""
        image=$(buildah from scratch)
        buildah add $image /python /
        root=$(buildah mount $image)
        ln -s python3 $root/usr/bin/python
        rm -r $root/usr/lib/python3*/EXTERNALLY-MANAGED $root/usr/share/doc $root/var/lib/apt/lists
        # The official image has no bytecode either.
        find $root -name __pycache__ -prune -exec rm -r {{}} +
        # pip must trust whatever this machine trusts.
        cp /trusted/{trusted.resolve().name} $root/etc/ssl/certs/ca-certificates.crt
        buildah config --env PATH={ENVIRONMENT["PATH"]} $image
        buildah commit $image $NAME
    """
    folders = [f"{root}:/python:ro", f"{trusted.resolve().parent}:/trusted:ro"]
    recipe = f"{root}{script}".encode() + trusted.read_bytes()
    return cached("node-python", recipe, lambda folder: _buildah(_PYTHON, script, folder, folders))


def _buildah(name, script, output, folders):
    """Runs `script`, which makes the image `$NAME`, and saves that in `output`. It has our network."""
    print(f"building {name}", file=sys.stderr)
    script = f"""
        printf %s "$HOSTS" > /etc/hosts
        printf %s "$RESOLVER" > /etc/resolv.conf
        export STORAGE_DRIVER=overlay TMPDIR=/tmp
        {script}
        buildah push --disable-compression $NAME docker-archive:/output/image.tar:$NAME
    """
    network = {"HOSTS": Path("/etc/hosts").read_text(), "RESOLVER": Path("/etc/resolv.conf").read_text()}
    proxies = {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")}
    with tempfile.TemporaryDirectory() as empty:
        command = [*enter(empty, [f"{output}:/output:rw", *folders]), "sh", "-euc", script]
        subprocess.run(command, env=ENVIRONMENT | network | proxies | {"NAME": name}, check=True)


def _node_root():
    """It has no Python, so whatever a test does on a node, it does without."""
    # iptables, which kube-proxy needs, comes with the network plugins.
    return _debian(
        "root", "trixie", "containerd,runc,containernetworking-plugins,buildah,netavark,iproute2,jq"
    )


def _debian(name, suite, packages):
    def fill(folder):
        assert shutil.which("debootstrap"), "debootstrap is missing; install it with your package manager"
        print(f"installing Debian with {packages}", file=sys.stderr)
        isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        options = ["--variant=minbase", f"--include={packages}", suite, folder / "root"]
        subprocess.run([*isolated, "debootstrap", *options], check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(folder / "root/var/cache/apt")

    return cached(f"node-debian-{name}", f"{suite} {packages}".encode(), fill) / "root"


if __name__ == "__main__":
    build_all()
