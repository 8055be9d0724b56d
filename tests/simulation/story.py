"""A story as text: one step a line, as in `kill m1 0.3` or `read serializable as=alice`."""

import inspect
from dataclasses import dataclass

STEPS = {}
"""By name, the coroutine function that carries a step out. Its first argument is the `Play`."""

_NUMBERS = {"seconds": int | float, "election": int | float, "count": int, "drift": int}


class StoryError(Exception):
    """The story cannot be told as it is written."""


def step(function):
    STEPS[function.__name__.rstrip("_").replace("_", "-")] = function
    return function


@dataclass(frozen=True)
class Story:
    seed: int
    """It decides what the steps leave open, such as each delay and who wins an election."""
    lines: tuple[str, ...]

    @classmethod
    def parse(cls, text):
        lines = [" ".join(line.partition("#")[0].lower().split()) for line in text.splitlines()]
        lines = [line for line in lines if line]
        match lines[0].split() if lines else None:
            case ["seed", seed] if seed.isdigit():
                return cls(int(seed), tuple(lines[1:]))
        raise StoryError("a story begins with a line such as `seed 1`")

    def __str__(self):
        return "\n".join([f"seed {self.seed}", *self.lines, ""])


def bind(line):
    """The step's function, its words and its options."""
    name, *words = line.split()
    if name not in STEPS:
        raise StoryError(f"`{line}`: there is no such step; there are {', '.join(sorted(STEPS))}")
    arguments = [value_of(word) for word in words if "=" not in word]
    pairs = [word.split("=", 1) for word in words if "=" in word]
    options = {"user" if key == "as" else key.replace("-", "_"): value_of(value) for key, value in pairs}
    try:
        bound = inspect.signature(STEPS[name]).bind(None, *arguments, **options)
    except TypeError as error:
        raise StoryError(f"`{line}`: {error}") from None
    for parameter, value in bound.arguments.items():
        if parameter in _NUMBERS and not isinstance(value, _NUMBERS[parameter]):
            raise StoryError(f"`{line}`: {value} is not a number that `{parameter}` can be")
    return STEPS[name], arguments, options


def value_of(word):
    if word.lstrip("+-").isdigit():
        return int(word)
    return float(word) if word.replace(".", "", 1).isdigit() else word


def switches(words, *known):
    """For each of `known`, whether it is among the words."""
    if unknown := set(words) - set(known):
        raise StoryError(f"expected any of {', '.join(known)}, and not {unknown.pop()}")
    return [word in words for word in known]
