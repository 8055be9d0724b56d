"""What a load saw. Times are on `time.monotonic`."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Request:
    operation: str
    is_write: bool
    start: float
    latency: float
    error: str | None = None

    @property
    def end(self) -> float:
        return self.start + self.latency


@dataclass(slots=True)
class Report:
    requests: list[Request] = field(default_factory=list)
    """In the order in which they ended."""
    wrong_answers: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Request]:
        return [request for request in self.requests if request.error is not None]

    @property
    def slowest(self) -> float:
        return max((request.latency for request in self.requests), default=0)

    def stalls(self, seconds: float = 3) -> list[Request]:
        return [request for request in self.requests if request.latency > seconds]

    def __str__(self) -> str:
        errors = Counter(f"{request.operation}: {request.error}" for request in self.errors)
        totals = (
            f"{len(self.requests)} requests, {errors.total()} errors, "
            f"{len(self.wrong_answers)} wrong answers, slowest {self.slowest:.2f} s"
        )
        kinds = (f"{count} x {text}" for text, count in errors.most_common())
        return "\n  ".join([totals, *kinds, *self.wrong_answers])
