"""Counting calls by key prefix, method and client, for `top`. These counts hold keys, so none is logged."""
