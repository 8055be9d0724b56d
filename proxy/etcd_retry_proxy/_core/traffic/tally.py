"""Counts by name, in bounded memory however many names there are."""

from typing import Final, Generic, TypeVar

from etcd_retry_proxy._core.traffic.keys import Reader, prefix_of

MAX_ROWS: Final = 1024
FIGURES: Final = (
    *("calls", "errors", "bytes_in", "bytes_out", "events"),
    *("timed_calls", "total_seconds", "max_seconds"),
)
"""Those of a `Row`, in the order in which they cross the control socket."""

_Name = TypeVar("_Name")


class Row:
    def __init__(self) -> None:
        self.calls = 0
        self.errors = 0
        self.bytes_in = 0
        self.bytes_out = 0
        self.events = 0
        self.timed_calls = 0
        self.total_seconds = 0.0
        self.max_seconds = 0.0

    def add(self, other: "Row") -> None:
        self.calls += other.calls
        self.errors += other.errors
        self.bytes_in += other.bytes_in
        self.bytes_out += other.bytes_out
        self.events += other.events
        self.timed_calls += other.timed_calls
        self.total_seconds += other.total_seconds
        self.max_seconds = max(self.max_seconds, other.max_seconds)

    def share_of(self, total: "Row") -> float:
        """The largest of its shares, so that neither a few huge lists nor many tiny calls are missed."""
        return max(
            self.calls / (total.calls or 1),
            (self.bytes_in + self.bytes_out) / (total.bytes_in + total.bytes_out or 1),
            self.events / (total.events or 1),
        )


class Table(Generic[_Name]):
    """When it is full, the lightest rows move to `other`. The sum stays exact, and heavy names stay."""

    def __init__(self) -> None:
        self.rows: dict[_Name, Row] = {}
        self.other = Row()

    def row(self, name: _Name) -> Row:
        row = self.rows.get(name)
        if row is None:
            if len(self.rows) >= MAX_ROWS:
                self.keep(MAX_ROWS // 4)
            row = self.rows[name] = Row()
        return row

    def total(self) -> Row:
        total = Row()
        total.add(self.other)
        for row in self.rows.values():
            total.add(row)
        return total

    def keep(self, count: int) -> None:
        """Leave the `count` heaviest rows, heaviest first."""
        total, rows = self.total(), self.rows
        shares = {name: row.share_of(total) for name, row in rows.items()}
        names = sorted(shares, key=shares.__getitem__, reverse=True)
        for name in names[count:]:
            self.other.add(rows[name])
        self.rows = {name: rows[name] for name in names[:count]}


class Tally:
    """What one viewer sees: the traffic on keys that begin with `under`, in three tables."""

    def __init__(self, depth: int, under: bytes) -> None:
        self._depth = depth
        self._under = under
        self.prefixes: Table[bytes] = Table()
        self.methods: Table[str] = Table()
        self.clients: Table[str] = Table()

    def clear(self) -> None:
        self.prefixes, self.methods, self.clients = Table(), Table(), Table()

    def count(self, key: bytes, method: str, client: str, amounts: Row) -> None:
        if not self._under or key.startswith(self._under):
            self.prefixes.row(prefix_of(key, self._depth)).add(amounts)
            self.methods.row(method).add(amounts)
            self.clients.row(client).add(amounts)


def count_events(tallies: list[Tally], response: bytes, method: str, client: str) -> bool:
    """Count each event of a watch response under its own key. False if it has none."""
    reader, amounts, counted = Reader(response), Row(), 0
    amounts.events = 1
    while (key := reader.next_event()) is not None:
        amounts.bytes_out, counted = reader.stop - counted, reader.stop
        for tally in tallies:
            tally.count(key, method, client, amounts)
    return counted > 0
