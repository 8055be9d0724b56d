"""Reading a page of Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class Metrics:
    """One scrape. Names are as they appear on the page, with `_total`, `_count` or `_bucket`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def samples(self, name: str, /, **labels: str) -> list[Sample]:
        """The series called `name` that carry `labels`."""
        # kube-apiserver's page has tens of thousands of lines, and the parser is slow.
        lines = "".join(line for line in self.text.splitlines(keepends=True) if line.startswith(name))
        return [
            sample
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def sum(self, name: str, /, **labels: str) -> float:
        """The sum of those series. A labelled counter has none until its first event, so that gives 0."""
        return sum(sample.value for sample in self.samples(name, **labels))

    def declares(self, name: str) -> bool:
        """Whether the page knows this metric, even with no series yet."""
        return any(
            f"# TYPE {name.removesuffix(suffix)} " in self.text
            for suffix in ("", "_count", "_sum", "_bucket")
        )
