"""`python -m tests.simulation`: run many schedules, or replay or shrink one story."""

import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from tests.simulation.play import Play
from tests.simulation.schedule import KINDS, schedule
from tests.simulation.shrink import kind_of, shrink
from tests.simulation.story import Story, StoryError


@click.command()
@click.argument("file", type=click.File(encoding="utf-8-sig"), required=False)
@click.option("--seed", type=int, help="Replay this schedule, or the story in FILE under this seed.")
@click.option("--shrink", "shorten", is_flag=True, help="Print the shortest story found that fails likewise.")
@click.option("--kind", type=click.Choice(list(KINDS)), help="Make only this kind of schedule.")
@click.option(
    "--count", type=click.IntRange(1), default=5000, show_default=True, help="How many seeds to run."
)
@click.option("--first", type=int, default=0, show_default=True, help="The first of them.")
@click.option("--jobs", type=click.IntRange(1), help="How many processes run them.  [default: one a core]")
def main(file, seed, shorten, kind, count, first, jobs):
    """Run the proxy against a simulated etcd, or replay the story in FILE. Exits with 1 on any violation.

    A story begins with a line such as `seed 1`, and has one step a line; `scenarios` has examples. A schedule
    is a story that `schedule.py` makes up. Steps run in order, and a fault that has a length goes on beside
    the later steps. Members are `m1`, `m2` and so on, or `leader` and `follower`, and times are in seconds.
    A client's step takes `as=alice` or `as=nobody`, and `via=2` for the second proxy.

    \b
    Set-up     cluster 3 [auth] [election=2]
               proxy [endpoints=m1,m2] [discover] [state] [exactly-once] [login] [pinned]
    Time       wait 1, traffic 6
    Clients    put, read [serializable], watch [from-now], load 0.4 watcher renewer callers=3 joiners=1
    Others     put-directly m1 30, put-elsewhere, compact
    Auth       log-in, enable-auth, disable-auth, change-password, grant, revoke, expire-tokens m1
    Members    kill|restart|freeze|partition|lag|overload m1 0.3, outage 1, handover, lead m1
    Messages   lost-request|lost-reply|late-delivery 1, distance m1 0.04, slow-name m1 1
    Sickness   starvation|slow-disk|narrow-path m1 5, dead-connection 5
    Receipts   compaction, lease-expiry, no-space
    Histories  stop|start m2 m3, snapshot, restore m1, restore same-id, wipe m1, force-new-cluster m1,
               join m2, diverge m1 +5, stale-read m1
    The proxy  pause-proxy 2, starve-proxy 6, restart-proxy

    To add a step, write a coroutine function under `@step` in a module that `play.py` imports. In the model,
    a diverged member does not evaluate a Txn by itself, and a slow name only delays the connection.
    """
    if file is None and seed is None:
        if shorten:
            raise click.UsageError("--shrink needs FILE or --seed")
        raise SystemExit(bool(search(range(first, first + count), kind, jobs)))
    try:
        story = Story.parse(file.read()) if file else schedule(seed, kind)
        story = Story(story.seed if seed is None else seed, story.lines)
        play = Play(story, traced=not shorten).run()
    except StoryError as error:
        raise click.UsageError(str(error)) from None
    if shorten and play.violations:
        story = shrink(story, kind_of(play.violations[0]))
        play = Play(story).run()
        click.echo(
            "".join(f"# {' '.join(text.split())}\n" for text in play.violations[:3]) + str(story), nl=False
        )
    else:
        click.echo("\n".join([*play.trace, *play.violations]) or "it does not fail")
    raise SystemExit(bool(play.violations))


def outcome(seed, kind):
    """A schedule's violations and counts, in a form that can cross between processes."""
    play = Play(schedule(seed, kind)).run()
    return play.violations, play.seen


def search(seeds, kind, jobs):
    start, seen, failed = time.monotonic(), Counter(), defaultdict(list)
    with ProcessPoolExecutor(jobs) as pool:
        run = partial(outcome, kind=kind)
        outcomes = map(run, seeds) if jobs == 1 else pool.map(run, seeds, chunksize=10)
        for seed, (violations, events) in zip(seeds, outcomes, strict=True):
            seen.update(events)
            if violations:
                failed[kind_of(violations[0])].append(seed)
                click.echo(f"{f'--kind {kind} ' * bool(kind)}--seed {seed}: {violations[0]}")
    for event, times in sorted(seen.items()):
        click.echo(f"{times:8}  {event}")
    for violation, its_seeds in failed.items():
        click.echo(f"{violation}: {len(its_seeds)} schedules, first --seed {its_seeds[0]}")
    failures = sum(map(len, failed.values()))
    click.echo(f"{len(seeds)} schedules in {time.monotonic() - start:.1f} s, {failures} with violations")
    return failures


if __name__ == "__main__":
    main()
