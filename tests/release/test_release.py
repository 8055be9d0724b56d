"""`make dist`, and the builds of the image that are not the default.

Nothing here is compiled. `tests/etcd/test_install.py` and the image's own tests hold the compiled builds.
"""

import json
import re
import shutil
import sys
import tarfile
import zipfile

import pytest

from etcd_retry_proxy._version import VERSION
from tests.support import run
from tests.support.image import REPOSITORY, Image

INTERPRETED = {"PROXY_CALL_PATH": "interpreted"}
WHEEL, SOURCE = f"etcd_retry_proxy-{VERSION}-py3-none-any.whl", f"etcd_retry_proxy-{VERSION}.tar.gz"
CHART, BILL = f"etcd-retry-proxy-{VERSION}.tgz", f"etcd-retry-proxy-{VERSION}.cdx.json"

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
async def checkout(tmp_path):
    """A git repository of the checkout as it is now, with one commit."""
    folder = tmp_path / "checkout"
    listed = await run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.stdout.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    await run(*git, "init")
    await run(*git, "add", ".")
    await run(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=Test")
    return folder


def make_dist(checkout, **options):
    return run(sys.executable, "-m", "tools.dist", cwd=checkout, timeout=500, **options)


async def head_of(checkout):
    return (await run("git", "rev-parse", "HEAD", cwd=checkout)).stdout.strip()


def break_the_call_path(checkout):
    with (checkout / "proxy/etcd_retry_proxy/_calls/call.py").open("a") as file:
        file.write("def (\n")


async def test_a_release_is_whole_and_names_its_commit(checkout):
    dist = checkout / "dist"
    dist.mkdir()
    (dist / "etcd_retry_proxy-0.1.0-py3-none-any.whl").touch()

    await make_dist(checkout, env=INTERPRETED)

    files = {WHEEL, SOURCE, CHART, BILL, "requirements.txt"}
    assert {file.name for file in dist.iterdir()} == {*files, "SHA256SUMS"}
    checked = await run("sha256sum", "--check", "SHA256SUMS", cwd=dist)
    assert set(checked.stdout.splitlines()) == {f"{name}: OK" for name in files}
    assert (await run("git", "status", "--porcelain", cwd=checkout)).stdout == "", "the pins were out of step"

    text = (dist / BILL).read_text()
    bill, pins = json.loads(text), re.findall(r"(?m)^(\S+)==(\S+)", (dist / "requirements.txt").read_text())
    assert {each["purl"] for each in bill["components"]} == {f"pkg:pypi/{name}@{v}" for name, v in pins}
    subject = bill["metadata"]["component"]
    assert (subject["name"], subject["version"]) == ("etcd-retry-proxy", VERSION)
    # It comes from `--version` of the installed wheel.
    assert subject["properties"] == [{"name": "etcd-retry-proxy:commit", "value": await head_of(checkout)}]
    assert "licenses" not in subject
    assert re.findall(r"(?:file|https?)://[^/]*", text) == ["http://cyclonedx.org"]  # That is its schema.
    assert str(checkout) not in text


async def test_a_changed_checkout_is_marked_and_a_stray_file_is_left_out(checkout):
    (checkout / "admin.key").write_text("secret")

    await make_dist(checkout, env=INTERPRETED | {"SOURCE_COMMIT": "0" * 40})

    with zipfile.ZipFile(checkout / "dist" / WHEEL) as wheel:
        assert wheel.read("etcd_retry_proxy/COMMIT").decode() == f"{await head_of(checkout)}-dirty\n"
    with tarfile.open(checkout / "dist" / SOURCE) as source:
        assert [name for name in source.getnames() if name.endswith("admin.key")] == []


async def test_a_release_that_does_not_compile_fails_and_keeps_the_last(checkout):
    break_the_call_path(checkout)
    (checkout / "dist").mkdir()
    (checkout / "dist" / WHEEL).touch()

    done = await make_dist(checkout, check=False)

    assert done.returncode == 1
    assert "PROXY_CALL_PATH=interpreted" in done.stderr
    assert [file.name for file in (checkout / "dist").iterdir()] == [WHEEL]


def test_an_image_that_does_not_compile_fails(checkout, tmp_path):
    break_the_call_path(checkout)

    with pytest.raises(AssertionError, match="The call path was not compiled"):
        Image(tmp_path, checkout)


def test_an_interpreted_image_can_be_asked_for_and_claims_no_commit_that_it_was_not_told(tmp_path):
    image = Image(tmp_path, **INTERPRETED)

    assert image.run(["etcd-retry-proxy", "--version"]) == f"etcd-retry-proxy, version {VERSION}\n"
    assert image.labels["org.opencontainers.image.revision"] == ""
    assert list(image.root.rglob("etcd_retry_proxy/**/*.so")) == []
