"""The metrics that every call adds to.

They are plain numbers, written only by the event loop, because prometheus_client takes a lock and walks a
histogram's buckets for each observation.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from etcd_retry_proxy._core.records import CallEnded
from etcd_retry_proxy._core.rpc import Code

PREFIX: Final = "etcd_retry_proxy_"
CALL_BUCKETS: Final = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.0,
    3.0,
    5.0,
    10.0,
    30.0,
    60.0,
)
_OVERHEAD_BUCKETS: Final = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)
# As go-grpc-prometheus spells them, so that they join with kube-apiserver's own.
CODE_NAMES: Final = {code: code.name.title().replace("_", "") for code in Code} | {
    Code.OK: "OK",
    Code.CANCELLED: "Canceled",
}


class _Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        names = [*map(floatToGoString, self.bounds), "+Inf"]  # type: ignore[no-untyped-call, unused-ignore]
        family.add_metric(labels, list(zip(names, accumulate(self.counts.copy()), strict=True)), self.sum)


class _Method:
    __slots__ = ("duration", "failed", "succeeded")

    def __init__(self) -> None:
        self.succeeded = 0
        self.failed: Counter[Code] = Counter()
        self.duration = _Histogram(CALL_BUCKETS)


class CallCounts(Collector):
    def __init__(self) -> None:
        self._methods: defaultdict[str, _Method] = defaultdict(_Method)
        self._overhead = _Histogram(_OVERHEAD_BUCKETS)

    def count(self, call: CallEnded) -> None:
        method, seconds = self._methods[call.method], call.seconds
        if seconds is not None:
            duration = method.duration
            duration.counts[bisect_left(CALL_BUCKETS, seconds)] += 1
            duration.sum += seconds
        if call.failure is not None:
            method.failed[call.failure.code] += 1
            return
        method.succeeded += 1
        if seconds is not None and call.upstream_seconds and not call.trouble:
            overhead, own_seconds = self._overhead, seconds - call.upstream_seconds
            overhead.counts[bisect_left(_OVERHEAD_BUCKETS, own_seconds)] += 1
            if own_seconds > 0:
                overhead.sum += own_seconds

    def count_refused(self, method: str, code: Code, calls: int) -> None:
        self._methods[method].failed[code] += calls

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            PREFIX + "calls", "Calls and streams that have ended.", labels=["method", "code"]
        )
        duration = HistogramMetricFamily(
            PREFIX + "call_duration_seconds", "Time to answer a unary call.", labels=["method"]
        )
        overhead = HistogramMetricFamily(
            PREFIX + "overhead_seconds",
            "What the handler adds to an untroubled unary call, without the extra hop and the transport.",
        )
        # This runs on another thread. Copying a dictionary is atomic, and iterating over one is not.
        for name, method in self._methods.copy().items():
            for code, count in {**method.failed, Code.OK: method.succeeded}.items():
                if count:
                    calls.add_metric([name, CODE_NAMES[code]], count)
            if any(method.duration.counts):
                method.duration.add_to(duration, name)
        self._overhead.add_to(overhead)
        yield from (calls, duration, overhead)
