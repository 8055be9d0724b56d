"""How `top` shows the traffic: as a table that fits the terminal, or as JSON."""

from collections.abc import Callable
from typing import Any, Final

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from etcd_retry_proxy._cli.params import printable
from etcd_retry_proxy._core.traffic.tally import MAX_ROWS, Row, Table

SECTIONS: Final = {"prefixes": "PREFIX", "methods": "METHOD", "clients": "CLIENT"}
ORDERS: Final[dict[str, Callable[[Row, Row], float]]] = {
    "load": lambda row, total: row.share_of(total),
    "calls": lambda row, _: row.calls,
    "bytes": lambda row, _: row.bytes_in + row.bytes_out,
    "latency": lambda row, _: row.max_seconds,
    "events": lambda row, _: row.events,
    "errors": lambda row, _: row.errors,
}
_COLUMNS: Final = {"CALLS": 5, "NOW/s": 5, "IN": 5, "OUT": 5, "AVG": 5, "MAX": 5, "EVENTS": 6, "ERR": 4}
_FIGURES_WIDTH: Final = sum(width + 1 for width in _COLUMNS.values())
_NARROWEST_NAME: Final = 12
_ROWS_WITHOUT_A_SCREEN: Final = 20


class Traffic:
    def __init__(self, seconds: float = 0) -> None:
        self.seconds = seconds
        self.tables: dict[str, Table[str]] = {section: Table() for section in SECTIONS}

    def add(self, sample: "Traffic") -> None:
        self.seconds += sample.seconds
        for section, table in self.tables.items():
            # First, so that what is busy now is listed, however much the old rows have gathered.
            table.keep(MAX_ROWS // 2)
            table.other.add(sample.tables[section].other)
            for name, row in sample.tables[section].rows.items():
                table.row(name).add(row)


def key_text(key: bytes) -> str:
    """Text that is safe on a terminal, and that no other key and none of our own labels can pass for."""
    if not key:
        return "(no key)"
    text = key.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    # `printable` would spell these as it does the bytes that are not UTF-8.
    text = printable(
        "".join(f"\\u{ord(c):04x}" if "\x80" <= c <= "\xff" and not c.isprintable() else c for c in text)
    )
    return "\\x28" + text[1:] if text.startswith("(") else text


def as_json(traffic: Traffic, order: str) -> dict[str, Any]:
    def figures(row: Row) -> dict[str, Any]:
        return {
            **{name: getattr(row, name) for name in ("calls", "errors", "bytes_in", "bytes_out", "events")},
            "mean_seconds": round(row.total_seconds / row.timed_calls, 6) if row.timed_calls else None,
            "max_seconds": round(row.max_seconds, 6) if row.timed_calls else None,
        }

    return {"seconds": round(traffic.seconds, 3), "total": figures(traffic.tables["methods"].total())} | {
        section: [{"name": name, **figures(row)} for name, row in _listed(table, order, MAX_ROWS)]
        for section, table in traffic.tables.items()
    }


def render(total: Traffic, last: Traffic, order: str, width: int | None, height: int | None = None) -> Text:
    """`last` is the latest sample. With no `width`, no name is cut."""
    counts = _share_lines(total, height)
    listed = {section: _listed(table, order, counts[section]) for section, table in total.tables.items()}
    name_width = max((cell_len(name) for rows in listed.values() for name, _ in rows), default=0)
    name_width = max(min(name_width, width - _FIGURES_WIDTH) if width else name_width, _NARROWEST_NAME)

    def line(name: str, cells: list[str]) -> str:
        figures = (cell.rjust(size) for cell, size in zip(cells, _COLUMNS.values(), strict=True))
        return " ".join(("\n" + _fitted(name, name_width), *figures))

    all_of_it = total.tables["methods"].total()
    text = Text(no_wrap=True, overflow="crop")
    text.append(
        f"In {total.seconds:.1f} s: {all_of_it.calls:,} calls, {_bytes(all_of_it.bytes_in)} in, "
        f"{_bytes(all_of_it.bytes_out)} out, {all_of_it.events:,} watch events"
    )
    for section, rows in listed.items():
        text.append("\n")
        text.append(line(SECTIONS[section], list(_COLUMNS)), "bold")
        latest = last.tables[section]
        unlisted_calls = latest.total().calls
        for name, row in rows:
            calls = unlisted_calls if name == "(other)" else latest.rows.get(name, Row()).calls
            unlisted_calls -= calls
            text.append(line(name, _cells(row, calls / last.seconds if calls else 0)))
    return text


def _listed(table: Table[str], order: str, count: int) -> list[tuple[str, Row]]:
    """At most `count` rows, of which the last may sum up the rest."""
    total, other = table.total(), Row()
    rows = sorted(table.rows.items(), key=lambda item: (-ORDERS[order](item[1], total), item[0]))
    other.add(table.other)
    if len(rows) <= count and not _has_any(other):
        return rows
    for _, row in rows[count - 1 :]:
        other.add(row)
    return [*rows[: count - 1], ("(other)", other)]


def _has_any(row: Row) -> bool:
    return bool(row.calls or row.bytes_out or row.errors or row.timed_calls)


def _share_lines(traffic: Traffic, height: int | None) -> dict[str, int]:
    """A short section leaves its lines to the others."""
    if height is None:
        return dict.fromkeys(SECTIONS, _ROWS_WITHOUT_A_SCREEN)
    wanted = {section: len(table.rows) + _has_any(table.other) for section, table in traffic.tables.items()}
    left, counts = height - 1 - 2 * len(SECTIONS), {}
    for place, section in enumerate(sorted(wanted, key=wanted.__getitem__)):
        counts[section] = max(1, min(wanted[section], left // (len(SECTIONS) - place)))
        left -= counts[section]
    return counts


def _fitted(name: str, width: int) -> str:
    """Cut in the middle, since both ends tell names apart."""
    if cell_len(name) > width:
        head = set_cell_size(name, (width - 2) // 2)
        name = head + ".." + set_cell_size(name[::-1], width - 2 - cell_len(head))[::-1]
    return set_cell_size(name, width)


def _cells(row: Row, calls_per_second: float) -> list[str]:
    timed = row.timed_calls
    return [
        _count(row.calls),
        _count(calls_per_second),
        _bytes(row.bytes_in) if row.bytes_in else "-",
        _bytes(row.bytes_out) if row.bytes_out else "-",
        _time(row.total_seconds / timed) if timed else "-",
        _time(row.max_seconds) if timed else "-",
        _count(row.events),
        _count(row.errors),
    ]


def _count(number: float) -> str:
    return _short(number) if number else "-"


def _bytes(number: int) -> str:
    return _short(number) + "B"


def _short(number: float) -> str:
    """At most four characters."""
    for unit in ("", "k", "M", "G", "T", "P"):
        if number < 999.5:
            return f"{number:.1f}{unit}" if number < 9.95 and (unit or number % 1) else f"{number:.0f}{unit}"
        number /= 1000
    return "many"


def _time(seconds: float) -> str:
    return _short(seconds * 1000) + "ms" if seconds < 0.9995 else _short(seconds) + "s"
