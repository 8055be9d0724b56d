"""A Kubernetes program's command line, read as that program reads it."""

import csv


def flag_name(word: object) -> str:
    """An underscore stands for a dash (WordSepNormalizeFunc in k8s.io/component-base)."""
    return str(word).partition("=")[0].replace("_", "-")


def list_entries(value: str) -> list[str]:
    """A list is one line of CSV, in which an entry may be quoted (pflag's StringSlice). Raises ValueError."""
    try:
        entries = next(filter(None, csv.reader(value.splitlines(), strict=True)), [])
    except csv.Error as error:
        raise ValueError(f"{value!r} is not a list that kube-apiserver takes: {error}") from None
    return [entry.strip() for entry in entries if entry.strip()]
