"""`python -m tests.simulation`: run many schedules, or replay one."""

import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from tests.simulation.schedule import Schedule, outcome


@click.command()
@click.option("--seed", type=int, help="Replay this schedule, and print all that happened in it.")
@click.option(
    "--count", type=click.IntRange(1), default=5000, show_default=True, help="How many seeds to run."
)
@click.option("--first", type=int, default=0, show_default=True, help="The first of them.")
def main(seed, count, first):
    """Run the proxy against a simulated etcd. Exits with 1 on any violation."""
    if seed is not None:
        schedule = Schedule(seed, traced=True).run()
        click.echo("\n".join([*schedule.trace, *schedule.violations]))
        raise SystemExit(bool(schedule.violations))
    start, seen, failed = time.monotonic(), Counter(), 0
    seeds = range(first, first + count)
    with ProcessPoolExecutor() as pool:
        for number, (violations, events) in zip(seeds, pool.map(outcome, seeds, chunksize=20), strict=True):
            seen.update(events)
            failed += bool(violations)
            for violation in violations:
                click.echo(f"--seed {number}: {violation}")
    for event, times in sorted(seen.items()):
        click.echo(f"{times:8}  {event}")
    click.echo(f"{count} schedules in {time.monotonic() - start:.1f} s, {failed} with violations")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
