"""Flags and environment in, one validated settings object out."""
