"""docs/retries.md says what the code's own tables say."""

import re

import pytest

from etcd_retry_proxy._core.retry import methods, outcomes


@pytest.fixture
def rows(pytestconfig):
    def under(heading):
        manual = (pytestconfig.rootpath / "docs/retries.md").read_text()
        section = manual.split(f"## {heading}\n")[1].split("\n## ")[0]
        cells = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
        return {name: rest for first, *rest in cells for name in re.findall(r"`(.+?)`", first)}

    return under


def test_every_method_is_listed_with_its_route_and_class(rows):
    listed = {name: cells[:2] for name, cells in rows("Methods").items()}
    assert listed == {m.name: [m.plan.route, m.plan.safety] for m in methods.METHODS.values()}


def test_every_transient_error_is_listed_with_its_outcome(rows):
    assert rows("Errors") == {
        message: [verdict.outcome, f"`{verdict.reason}`"] for message, verdict in outcomes.TRANSIENT.items()
    }
