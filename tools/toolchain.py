"""The programs that the tests need, installed on first use into `~/.cache/etcd-retry-proxy`.

    python -m tools.toolchain            install those that `make test` needs, as it does first
    python -m tools.toolchain NAME...    install these, and print their paths

Each folder `tools/go/<module>/cmd/<name>` is a program called `<name>`, rebuilt when its source changes.
`grpc-js` is the script in `tools/node/grpc-js` with its packages, which `node` runs.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from etcd_retry_proxy._lab.cache import CONDA_ETCD, cached, conda_program

_GO_MODULES = Path(__file__).parent / "go"
_GRPC_JS = Path(__file__).parent / "node" / "grpc-js"
# It takes a quarter of an hour to compile, so its programs are built only when asked for by name.
_KUBERNETES = _GO_MODULES / "kubernetes-1.37"

# Others' programs, each the `tool` of the module with its name.
_GO_TOOLS = ("h2spec", "promtool")

# name: (conda-forge package, program)
_CONDA = {
    "etcd-3.4": (CONDA_ETCD, "etcd"),
    "go": ("go-nocgo==1.26.3", "go"),
    "helm": ("kubernetes-helm==4.2.0", "helm"),
    "kube-apiserver-1.34": ("kubernetes-server==1.34.3", "kube-apiserver"),
    "kubeadm-1.34": ("kubernetes-server==1.34.3", "kubeadm"),
    "kubectl": ("kubernetes-client==1.34.3", "kubectl"),
    "prometheus": ("prometheus==2.34.0", "prometheus"),
}


def etcd_version() -> str:
    """The etcd release line under test: `$ETCD_VERSION`, or 3.6."""
    return os.environ.get("ETCD_VERSION", "").strip() or "3.6"


def kubernetes_version() -> str:
    """The Kubernetes release line under test: `$KUBERNETES_VERSION`, or 1.34."""
    return os.environ.get("KUBERNETES_VERSION", "").strip() or "1.34"


def path(name: str) -> Path:
    """The program called `name`, installed first if need be.

    `etcd`, `kube-apiserver` and `kubeadm` are the versions under test.
    """
    if name == "etcd":
        name = f"etcd-{etcd_version()}"
    elif name in ("kube-apiserver", "kubeadm"):
        name = f"{name}-{kubernetes_version()}"
    if name in _CONDA:
        return conda_program(*_CONDA[name])
    if name == "grpc-js":
        return _install_grpc_js()
    programs = _go_programs()
    if name not in programs:
        raise LookupError(f"no program is called {name!r}; there are {', '.join(sorted(_CONDA | programs))}")
    return _build(name, *programs[name])


def _go_programs() -> dict[str, tuple[Path, str]]:
    """name: (module, package pattern)"""
    mains = (source.parent for source in sorted(_GO_MODULES.glob("*/cmd/*/*.go")))
    ours = {main.name: (main.parents[1], f"./cmd/{main.name}") for main in mains}
    return ours | {name: (_GO_MODULES / name, "tool") for name in _GO_TOOLS}


def _go_flags(module: Path) -> tuple[str, ...]:
    linker = "-s -w"
    # Kubernetes learns its own version from the linker, and kubeadm does not work without it.
    if release := re.search(r"k8s\.io/kubernetes (v(\d+)\.(\d+)\S+)", (module / "go.mod").read_text()):
        for variable, value in zip(("gitVersion", "gitMajor", "gitMinor"), release.groups(), strict=True):
            linker += f" -X k8s.io/component-base/version.{variable}={value}"
    # The tag spares promtool the SDKs of a dozen clouds.
    return ("-trimpath", "-buildvcs=false", f"-ldflags={linker}", "-tags=remove_all_sd")


def _build(name: str, module: Path, package: str) -> Path:
    sources = sorted(
        file
        for file in module.rglob("*")
        if file.is_file()
        and (file.is_relative_to(module / package) or not file.is_relative_to(module / "cmd"))
    )
    contents = [(str(file.relative_to(module)), file.read_bytes()) for file in sources]
    flags = _go_flags(module)

    def fill(folder: Path) -> None:
        print(f"building {name}", file=sys.stderr)
        # Another Go's GOROOT would not fit this compiler.
        env = {key: value for key, value in os.environ.items() if key != "GOROOT"}
        subprocess.run(
            ["nice", path("go"), "build", *flags, "-o", folder, package],
            cwd=module,
            env=env | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOWORK": "off"},
            check=True,
        )

    return cached(name, repr([_CONDA["go"], flags, contents]).encode(), fill) / name


def _install_grpc_js() -> Path:
    sources = [_GRPC_JS / name for name in ("client.js", "package.json", "package-lock.json")]

    def fill(folder: Path) -> None:
        for source in sources:
            shutil.copy(source, folder)
        flags = ["--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "ci", *flags], cwd=folder, stdout=sys.stderr, check=True)

    return cached("grpc-js", b"".join(source.read_bytes() for source in sources), fill) / "client.js"


def main(names: list[str]) -> None:
    for name in names:
        print(path(name))
    if not names:
        # A build that is left to a test counts against that test's time limit.
        quick = [name for name, (module, _) in _go_programs().items() if module != _KUBERNETES]
        for name in ["etcd", "grpc-js", *_CONDA, *quick]:
            path(name)


if __name__ == "__main__":
    main(sys.argv[1:])
