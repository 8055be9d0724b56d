"""The product works once installed, away from the checkout and without the development tools."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from etcd_retry_proxy._lab.ports import free_port
from etcd_retry_proxy._lab.process import Process
from etcd_retry_proxy._version import VERSION
from tests.support import QUICK_COMPILE, eventually, run
from tools import toolchain

CHECKOUT = Path(__file__).parents[2]

# Each step has its own limit, and a busy machine needs more for all of them than a test usually gets.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
async def repository(tmp_path_factory):
    """A git repository of the checkout as it is now, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listed = await run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.stdout.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    await run(*git, "init")
    await run(*git, "add", ".")
    await run(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=Test")
    return folder


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def home(tmp_path):
    """What a fresh machine offers: no etcd on PATH and nothing in the cache."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sh").symlink_to(shutil.which("sh"))
    return {"PATH": str(tmp_path / "bin"), "XDG_CACHE_HOME": str(tmp_path / "cache")}


async def install(folder, requirement):
    """Install into a new environment. Returns the command."""
    await run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python")
    await run(*pip, "install", "--no-compile", requirement, timeout=400)
    assert "grpcio-tools" not in (await run(*pip, "freeze")).stdout.replace("_", "-")
    return folder / "venv/bin/etcd-retry-proxy"


async def check_serve(program, cluster, connect, folder, key, *, compiled):
    url = f"http://127.0.0.1:{free_port()}"
    flags = [
        f"--endpoints={cluster.endpoints}",
        f"--listen={url}",
        f"--metrics-listen=127.0.0.1:{free_port()}",
    ]
    proxy = Process([program, "serve", *flags], folder / "serve.log", cwd=folder)
    try:
        await (await connect(url)).status(wait_for_ready=True)
        await (await connect(url)).put(key, "through the proxy")
        assert (await (await connect(cluster.urls[0])).kv(key)).value == b"through the proxy"
    finally:
        code = await proxy.stop()
        print(proxy.output())
    assert code == 0
    assert f"compiled={str(compiled).lower()}" in proxy.output()


@pytest.mark.long
async def test_wheel_serves_and_runs_the_demo_on_a_given_etcd(
    repository, shared_cluster, connect, prefix, tmp_path, home
):
    build = (sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
    await run(*build, env=QUICK_COMPILE, timeout=500)
    program = await install(tmp_path, next(tmp_path.glob("*.whl")))
    commit = (await run("git", "rev-parse", "HEAD", cwd=repository)).stdout
    assert (await run(program, "--version")).stdout == f"etcd-retry-proxy, version {VERSION}\ncommit {commit}"
    await check_serve(program, shared_cluster, connect, tmp_path, prefix, compiled=True)

    without_etcd = await run(program, "demo", check=False, cwd=tmp_path, env=home)
    assert without_etcd.returncode == 1
    assert "pass --etcd PATH" in without_etcd.stderr

    # The other test plays the demo to its end.
    demo = Process(
        [program, "demo", "--etcd", toolchain.path("etcd")], tmp_path / "demo.log", home, cwd=tmp_path
    )
    try:
        await eventually(lambda: "The proxy is at" in demo.output() or not demo.running, timeout=60)
        assert demo.running, demo.output()
    finally:
        await demo.stop()


@pytest.mark.long
async def test_git_url_with_no_compiler_serves_and_runs_the_demo_on_a_fetched_etcd(
    repository, shared_cluster, connect, prefix, tmp_path, home, monkeypatch
):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    # The pip that comes with Python 3.11 wants a host in the URL.
    url = repository.as_uri().replace("file://", "git+file://localhost")
    program = await install(tmp_path, f"etcd-retry-proxy[demo] @ {url}")
    await check_serve(program, shared_cluster, connect, tmp_path, prefix, compiled=False)

    output = (await run(program, "demo", cwd=tmp_path, env=home, timeout=300)).stdout
    assert "etcd 3.4.16 is at" in output
    assert re.search(r"^Leader killed +2 +[1-9]", output, re.MULTILINE), output


@pytest.mark.long
async def test_the_manuals_commands_for_systemd_install_the_pinned_versions(repository, tmp_path):
    lines = (CHECKOUT / "docs/deploy.md").read_text().splitlines()
    script = "\n".join(line for line in lines if re.match(r"python3 -m venv /opt/|/opt/\S+/pip ", line))
    script = script.replace("/opt/etcd-retry-proxy", str(tmp_path)).replace("python3", sys.executable, 1)

    await run("sh", "-ec", script, cwd=repository, env={"PROXY_CALL_PATH": "interpreted"}, timeout=500)

    assert VERSION in (await run(tmp_path / "bin/etcd-retry-proxy", "--version")).stdout
    pins = re.findall(r"^\S+==\S+", (CHECKOUT / "deploy/image/requirements.txt").read_text(), re.MULTILINE)
    installed = (await run(tmp_path / "bin/pip", "freeze")).stdout.lower().replace("_", "-")
    assert set(re.findall(r"^\S+==\S+", installed, re.MULTILINE)) == set(pins)
