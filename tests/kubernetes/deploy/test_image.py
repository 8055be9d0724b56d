"""What the Dockerfile builds by default. `tests/release` has its other builds."""

import json
import re

import pytest

from etcd_retry_proxy._version import VERSION
from tests.support.image import REPOSITORY, Image

COMMIT = "0123456789abcdef0123456789abcdef01234567"

pytestmark = pytest.mark.timeout(600)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"), SOURCE_COMMIT=COMMIT)


def test_the_last_stage_alone_runs_the_commands_that_a_node_needs(image):
    entrypoint = json.loads(image.config["ENTRYPOINT"])

    assert VERSION in image.run([*entrypoint, "--version"])
    assert "--endpoints" in image.run([*entrypoint, *json.loads(image.config["CMD"]), "--help"])
    for command in ("status", "kubeadm-patches"):
        assert "--metrics-listen" in image.run([*entrypoint, command, "--help"])


def test_the_image_runs_the_compiled_call_path(image):
    where = "import etcd_retry_proxy._transport.native.http2 as module; print(module.__file__)"
    assert image.run(["python", "-c", where]).strip().endswith(".so")


def test_the_image_holds_the_pinned_packages_and_nothing_else(image):
    listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    installed = {package for package in image.run(["python", "-c", listing]).split() if "etcd" not in package}

    pins = re.findall(r"^\S+==\S+", (REPOSITORY / "deploy/image/requirements.txt").read_text(), re.MULTILINE)
    assert {package.lower().replace("_", "-") for package in installed} == set(pins)


def test_the_labels_and_the_program_name_the_version_and_the_commit(image):
    assert image.labels["org.opencontainers.image.version"] == VERSION
    assert image.labels["org.opencontainers.image.revision"] == COMMIT
    assert image.run(["etcd-retry-proxy", "--version"]).endswith(f"\ncommit {COMMIT}\n")


def test_the_default_user_is_not_root_and_can_read_everything(image):
    assert int(image.config["USER"].partition(":")[0]) > 0
    assert [file for file in (image.root / "opt").rglob("*") if not file.stat().st_mode & 0o004] == []
