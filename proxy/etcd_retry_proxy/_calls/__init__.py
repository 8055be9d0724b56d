"""Carries out the core's decisions for each call and stream. A driver decides nothing by itself.

`service` takes what a listener hands over. A unary call passes `intake`, becomes a `client_call`, and is sent
by a `call`, with `exactly_once` or `joins` in between for the methods that they cover. Watches and keepalives
go to `streams`, and every other stream to `passthrough`.
"""
