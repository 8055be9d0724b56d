"""Decisions, with no I/O, clock or gRPC. Time and randomness are handed in."""
