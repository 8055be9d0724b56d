"""Fuzzes the native transport and the readers of etcd's messages, guided by coverage.

    python -m tests.fuzz --duration 20m
    python -m tests.fuzz --replay .fuzz/crash-...

A crash, an input that takes 10 s or a process of 1 GB ends the run with an error, and saves the input.
"""

import argparse
import sys
from pathlib import Path

import atheris
import durationpy

_FOLDER = Path(".fuzz")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__.splitlines()[0])
    parser.add_argument("--duration", type=durationpy.from_str, default="20m", help="such as 90s or 20m")
    parser.add_argument("--replay", type=Path, metavar="PATH", help="run a saved input, or a folder of them")
    options = parser.parse_args()
    with atheris.instrument_imports(include=["etcd_retry_proxy"]):
        from tests.fuzz import targets

    if options.replay:
        for file in options.replay.iterdir() if options.replay.is_dir() else [options.replay]:
            targets.run(file.read_bytes())
        return
    # The next run goes on from the inputs that this one found useful.
    corpus = _FOLDER / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    seconds = max(1, round(options.duration.total_seconds()))
    flags = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", "-max_len=512"]
    flags += ["-len_control=0", "-print_final_stats=1", f"-artifact_prefix={_FOLDER}/"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], targets.run)
    atheris.Fuzz()


main()
