"""The release. It is written here because asking `importlib.metadata` would slow every start."""

VERSION = "0.2.0"
