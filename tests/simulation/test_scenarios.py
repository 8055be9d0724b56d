"""The stories in `scenarios`. `python -m tests.simulation FILE` replays one."""

import asyncio
from pathlib import Path

import pytest

from tests.simulation.play import Play
from tests.simulation.story import Story, StoryError

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))
SEEDS = 3
"""Any change to the proxy shifts the delays that a seed draws, so a story must hold under any seed."""


def violations_of(path):
    story = Story.parse(path.read_text())
    return [
        text for more in range(SEEDS) for text in Play(Story(story.seed + more, story.lines)).run().violations
    ]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
async def test_scenario_breaks_no_promise(path):
    # A story runs a loop of its own.
    assert await asyncio.to_thread(violations_of, path) == []


def test_story_is_read_as_people_type_it():
    story = Story.parse("# Why.\r\n\r\nSeed 7\r\n  cluster 3  # Three.\r\nKill\tM1  0.3")
    assert story == Story(7, ("cluster 3", "kill m1 0.3")) == Story.parse(str(story))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "seed 1"),
        ("seed 1;proxy", "cluster 3"),
        ("seed 1;cluster 3;explode", "no such step"),
        ("seed 1;cluster 3;kill m1", "seconds"),
        ("seed 1;cluster 3;kill m4 1", "there is no m4"),
        ("seed 1;cluster 3;wait long", "number"),
        ("seed 1;cluster 3;put", "there is no proxy 1"),
        ("seed 1;cluster 3;proxy;read quickly", "not quickly"),
        ("seed 1;cluster 3;proxy;restore m1", "no snapshot"),
    ],
)
async def test_story_that_cannot_be_told_says_why(text, cause):
    with pytest.raises(StoryError, match=cause):
        await asyncio.to_thread(lambda: Play(Story.parse(text.replace(";", "\n"))).run())
