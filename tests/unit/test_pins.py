"""The image's pins are in step with pyproject.toml. `make dist` brings them in step."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).parents[2]
DECLARED = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("requirements.txt", DECLARED["project"]["dependencies"]),
        ("build-requirements.txt", DECLARED["build-system"]["requires"]),
    ],
)
def test_every_dependency_is_pinned_with_hashes_and_no_index_is_named(name, needs):
    lines = (REPOSITORY / "deploy/image" / name).read_text().replace("\\\n", "").splitlines()
    pin = re.compile(r"([\w-]+)==(\S+)(?: +--hash=sha256:[0-9a-f]{64})+")
    matches = [pin.fullmatch(line) for line in lines if not line.startswith("#")]
    assert all(matches)
    versions = dict(match.groups() for match in matches)

    for need in map(Requirement, needs):
        assert versions[canonicalize_name(need.name)] in need.specifier
