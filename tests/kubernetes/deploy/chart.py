"""Runs Helm on the chart, starting from the values in its manual."""

import json
from pathlib import Path

import yaml

from tests.support import run
from tools import toolchain

CHART = Path(__file__).parents[3] / "deploy/helm/etcd-retry-proxy"


def manual_values():
    manual = (CHART.parents[2] / "docs/helm.md").read_text().replace("YOUR_REGISTRY", "example.test")
    return yaml.safe_load(manual.partition("```yaml\n")[2].partition("```")[0])


async def helm(folder, *words, values=(), kubeconfig=None, **options):
    """Later `values` win. Helm keeps its files in `folder`, and knows no cluster but `kubeconfig`."""
    files = [folder / f"values-{index}.json" for index in range(len(values))]
    for file, content in zip(files, values, strict=True):
        file.write_text(json.dumps(content))
    env = {f"HELM_{kind}_HOME": folder / "helm" for kind in ("CACHE", "CONFIG", "DATA")}
    env["KUBECONFIG"] = kubeconfig or folder / "none"
    return await run(
        toolchain.path("helm"), *words, *(f"--values={file}" for file in files), env=env, **options
    )


async def render(folder, values, chart=CHART):
    """The objects, by kind."""
    done = await helm(folder, "template", "etcd-retry-proxy", chart, values=[manual_values(), values])
    return {found["kind"]: found for found in yaml.safe_load_all(done.stdout) if found}
