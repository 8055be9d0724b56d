"""Cuts a failing story down to the steps, words and numbers that it needs to fail in the same way."""

import re

from tests.simulation.play import Play
from tests.simulation.story import Story, StoryError, value_of

_SEEDS = 4
"""A shorter story draws other delays from the same seed, so each gets a few."""
_ROUND_SECONDS = (0.1, 0.3, 1, 3, 10)


def kind_of(violation):
    """Its first words, without the caller and the numbers."""
    return re.sub(r"\d+", "N", re.sub(r"^(call|stream) \d+[^:]*: ", "", violation).partition(":")[0])


def shrink(story, kind):
    tried = set()
    while True:
        before = story
        for propose in (_without_steps, _simpler_steps):
            place = 0
            # After a success, the next proposal to try has the place of the last one.
            while place < len(proposals := list(propose(story.lines))):
                lines = proposals[place]
                found = lines not in tried and _failing(lines, story.seed, kind)
                tried.add(lines)
                story, place = found or story, place + (not found)
        if story == before:
            return story


def _failing(lines, seed, kind):
    for story in (Story(other, lines) for other in dict.fromkeys([seed, *range(1, _SEEDS)])):
        try:
            play = Play(story).run()
        except StoryError:
            return None
        if kind in map(kind_of, play.violations):
            return story
    return None


def _without_steps(lines):
    for count in (4, 2, 1):
        for end in range(len(lines), count, -count):
            yield lines[: end - count] + lines[end:]


def _simpler_steps(lines):
    for number, line in enumerate(lines):
        for simpler in _simpler(*line.split()):
            yield (*lines[:number], " ".join(simpler), *lines[number + 1 :])


def _simpler(name, *words):
    if name == "traffic":
        yield from (["read"], ["read", "serializable"], ["put"], ["wait", words[0]])
    for place, word in enumerate(words):
        before, after = [name, *words[:place]], list(words[place + 1 :])
        yield before + after
        option, equals, text = word.rpartition("=")
        if (
            not isinstance(value := value_of(text), str)
            and not word.startswith(("+", "-"))
            and "window" not in option
        ):
            counts = name in ("cluster", "put", "put-directly", "put-elsewhere") or option
            for smaller in (1, 3) if counts else _ROUND_SECONDS:
                if smaller < value:
                    yield [*before, f"{option}{equals}{smaller}", *after]
