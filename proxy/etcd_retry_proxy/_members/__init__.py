"""Probing, discovery, links and slots. This package is the only writer of cluster state."""
