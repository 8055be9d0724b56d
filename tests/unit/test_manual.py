"""The manual says what the code's own tables say, and points only at what exists."""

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


def test_each_guarantee_names_a_test_that_exists(pytestconfig):
    root = pytestconfig.rootpath
    named = re.findall(r"`(\S+\.py)::(\w+)`", (root / "docs/guarantees.md").read_text())
    missing = [name for file, name in named if f"def {name}(" not in (root / "tests/etcd" / file).read_text()]
    assert named
    assert not missing


def test_every_link_leads_to_a_file_and_a_heading(pytestconfig):
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*pytestconfig.rootpath.glob("*.md"), *pytestconfig.rootpath.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
