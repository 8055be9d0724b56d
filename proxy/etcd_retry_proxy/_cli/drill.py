"""`etcd-retry-proxy drill`."""

import asyncio
import importlib.util
import itertools
import json
import os
import shutil
import signal
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from etcd_retry_proxy._cli.params import DURATION, Word
from etcd_retry_proxy._lab.cache import find_etcd
from etcd_retry_proxy._lab.drill import KINDS, Act, Drill, possible_kinds, start_drill
from etcd_retry_proxy._lab.process import LocalError
from etcd_retry_proxy._lab.report import Report

_T = TypeVar("_T")
_DEFAULT_SECONDS = 30
_STALL_SECONDS = 3
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
ETCD_OPTION = click.option(
    "--etcd",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path),
    metavar="PATH",
    help="The etcd to run.  [default: etcd on PATH, or else conda-forge's build, fetched once]",
)


def _check_report(ctx: click.Context, param: click.Parameter, file: Path | None) -> Path | None:
    """Refuse now what would otherwise fail only after the whole run."""
    if file is None:
        return None
    if file.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"{str(file)!r} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise click.BadParameter(f"{str(file.parent)!r} is not a folder that can be written to")
    if not importlib.util.find_spec("matplotlib"):
        raise click.BadParameter("drawing needs matplotlib; run `pip install matplotlib`")
    return file


@click.command(
    "drill",
    short_help="Compare a direct connection with the proxy under faults.",
    context_settings={"allow_interspersed_args": False},
)
@click.option(
    "--fault",
    type=Word([*KINDS, "all"]),
    default="all",
    show_default=True,
    help="What happens, over and over.",
)
@click.option(
    "--duration",
    type=DURATION,
    help=f"How long faults go on.  [default: {_DEFAULT_SECONDS}s, or until COMMAND ends]",
)
@click.option("--exactly-once", is_flag=True, help="Run the proxy with --exactly-once.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_report,
    help="Draw latency over time, with the faults marked, to a .png, .svg or .pdf file.",
)
@ETCD_OPTION
@click.argument("program", nargs=-1, metavar="[-- COMMAND...]")
def command(
    fault: str,
    duration: float | None,
    exactly_once: bool,
    as_json: bool,
    report: Path | None,
    etcd: Path | None,
    program: tuple[str, ...],
) -> None:
    """Start three etcd members and the proxy on loopback, and run the same load directly and through the
    proxy while faults strike. Exits with 1 if the proxy gave a wrong answer. It touches no other
    cluster.

    With COMMAND, run that in place of the load, and exit with its code. It finds the members in
    $ETCD_ENDPOINTS and $ETCDCTL_ENDPOINTS, and the proxy in $ETCD_PROXY_ENDPOINT. With `learner` or `all`,
    the last member answers only during that fault.

    \b
    The faults:
      move             The leader hands over
      kill             The leader gets SIGKILL, and starts again after the election
      freeze           The leader gets SIGSTOP for 5 s
      restart          The leader gets SIGTERM, and starts again
      partition        The leader is cut off from its peers for 5 s
      learner          A learner is among the endpoints
      starve           For 6 s, a follower runs for 30 ms and stops for 400 ms, in turn
      slow-disk        For 6 s, a follower's fsync takes 300 ms (needs Linux 5.5)
      slow-leader      The same happens to the leader
      dead-connection  The busiest connection of each side goes silent for 6 s
      mtu              For 6 s, the path to the leader drops anything over 1 KB
      distance         For 6 s, the members are 40, 20 and 1 ms away
      defrag           The leader defragments for 5 s
      all              Each in turn, at least once, which takes about two minutes
    """
    if program and (as_json or report):
        raise click.UsageError("--json and --report describe the built-in load, which COMMAND replaces")
    if program and not shutil.which(program[0]):
        raise click.UsageError(f"COMMAND {program[0]!r} is not a program that can be run")
    kinds = possible_kinds() if fault == "all" else (fault,)
    flags = ["--exactly-once"] if exactly_once else []
    try:
        etcd = etcd or find_etcd()
        if program:
            raise SystemExit(run_until_signal(_host(program, etcd, kinds, flags, duration)))
        version, acts = run_until_signal(
            _compare(etcd, kinds, flags, _DEFAULT_SECONDS if duration is None else duration)
        )
        title = " ".join([f"etcd {version}, three members; etcd-retry-proxy", *flags])
        if as_json:
            click.echo(json.dumps(_as_json(version, exactly_once, acts), indent=2))
        else:
            _show(title, acts)
        if report:
            from etcd_retry_proxy._lab.plot import draw  # matplotlib is optional.

            draw(acts, title, report)
    except (LocalError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if wrong_answers := [wrong for act in acts for wrong in act.proxied.wrong_answers]:
        raise click.ClickException("\n  ".join(["the proxy gave wrong answers:", *wrong_answers]))


def run_until_signal(work: Coroutine[Any, Any, _T]) -> _T:
    """Run `work`, and let it clean up after a signal."""

    async def main() -> _T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise click.Abort from None


async def _compare(
    etcd: Path, kinds: Sequence[str], flags: list[str], seconds: float
) -> tuple[str, list[Act]]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description:<22}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Starting etcd", total=None)

        async def advance() -> None:
            start = time.monotonic()
            while True:
                # The last fault runs to its end, so the time can pass before the work is done.
                progress.update(
                    bar, total=1, completed=min(0.99, (time.monotonic() - start) / (seconds or 1))
                )
                await asyncio.sleep(0.2)

        async with start_drill(etcd, kinds, *flags) as drill:
            version = (await drill.cluster.members[0].status()).version
            advancing = asyncio.create_task(advance())
            try:
                return version, await drill.compare(
                    kinds, seconds, lambda kind: progress.update(bar, description=f"Fault: {kind}")
                )
            finally:
                advancing.cancel()


async def _host(
    program: Sequence[str], etcd: Path, kinds: Sequence[str], flags: list[str], seconds: float | None
) -> int:
    """Run the user's program among faults. Returns its exit code, as a shell would report it."""
    async with start_drill(etcd, kinds, *flags) as drill:
        members = ",".join(drill.urls)
        env = {
            "ETCD_ENDPOINTS": members,
            "ETCDCTL_ENDPOINTS": members,
            "ETCD_PROXY_ENDPOINT": drill.proxy.url,
        }
        child = await asyncio.create_subprocess_exec(*program, env=os.environ | env)
        ended = asyncio.create_task(child.wait())
        faults = asyncio.create_task(_keep_striking(drill, kinds, seconds))
        try:
            await asyncio.wait([ended, faults], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                faults.result()
            code = await asyncio.shield(ended)
        finally:
            faults.cancel()
            if child.returncode is None:
                child.terminate()
                if not (await asyncio.wait([ended], timeout=5))[0]:
                    child.kill()
            await asyncio.gather(ended, faults, return_exceptions=True)
    return code if code >= 0 else 128 - code


async def _keep_striking(drill: Drill, kinds: Sequence[str], seconds: float | None) -> None:
    start = time.monotonic()
    for kind in itertools.cycle(kinds):
        async with drill.staged(kind):
            fault = await drill.strike(kind)
        click.echo(
            f"drill: {kind} of {fault.member}, {fault.start - start:.1f} s to {fault.end - start:.1f} s",
            err=True,
        )
        if seconds is not None and time.monotonic() - start >= seconds:
            return


def _total(reports: Sequence[Report]) -> Report:
    return Report(
        [request for report in reports for request in report.requests],
        [wrong for report in reports for wrong in report.wrong_answers],
    )


def _summary(report: Report) -> dict[str, Any]:
    return {
        "calls": len(report.requests),
        "errors": len(report.errors),
        "wrong_answers": len(report.wrong_answers),
        "stalls": len(report.stalls(_STALL_SECONDS)),
        "slowest_seconds": round(report.slowest, 3),
        "error_messages": dict(Counter(f"{e.operation}: {e.error}" for e in report.errors).most_common()),
    }


def _row(acts: Sequence[Act]) -> dict[str, Any]:
    return {
        "times": sum(len(act.faults) for act in acts),
        "direct": _summary(_total([act.direct for act in acts])),
        "proxy": _summary(_total([act.proxied for act in acts])),
    }


def _as_json(version: str, exactly_once: bool, acts: Sequence[Act]) -> dict[str, Any]:
    return {
        "etcd_version": version,
        "exactly_once": exactly_once,
        "faults": {act.kind: _row([act]) for act in acts},
        "total": _row(acts),
    }


def _show(title: str, acts: Sequence[Act]) -> None:
    # etcd's messages are text, not markup.
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{title}\nEach cell is direct / through the proxy. A stall is a call over {_STALL_SECONDS} s.\n"
    )
    cells = {"Calls": "calls", "Errors": "errors", "Wrong": "wrong_answers", "Stalls": "stalls"}
    table = Table("Fault", box=None, pad_edge=False)
    for heading in ("Times", *cells, "Slowest (s)"):
        table.add_column(heading, justify="right")
    total = _row(acts)
    rows = {act.kind: _row([act]) for act in acts} | ({"total": total} if len(acts) > 1 else {})
    for name, row in rows.items():
        direct, proxy = row["direct"], row["proxy"]
        table.add_row(
            name,
            str(row["times"]),
            *(f"{direct[key]} / {proxy[key]}" for key in cells.values()),
            f"{direct['slowest_seconds']:.2f} / {proxy['slowest_seconds']:.2f}",
        )
    console.print(table)
    for side, heading in (("direct", "Direct errors"), ("proxy", "Errors through the proxy")):
        if messages := total[side]["error_messages"]:
            console.print(f"\n{heading}:")
            for message, count in messages.items():
                console.print(f"{count:6}  {message}", soft_wrap=True)
