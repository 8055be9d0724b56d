"""For the commands that talk to a running proxy: finding it, and their end of its control socket."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Iterator
from typing import Any, Final

import click

from etcd_retry_proxy._check.running import fetch_status
from etcd_retry_proxy._cli.params import BadSettings, printable
from etcd_retry_proxy._client_names import peer_of
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN
from etcd_retry_proxy._config.variables import PREFIX
from etcd_retry_proxy._control.protocol import (
    ROOT,
    ControlError,
    encode,
    socket_name,
    uid_of_outsiders,
)
from etcd_retry_proxy._core.address import Address

_PATIENCE_SECONDS: Final = 30.0
_MAX_MESSAGE_BYTES: Final = 16 << 20


def _address(context: click.Context, parameter: click.Parameter, text: str) -> Address:
    try:
        return parse_metrics_address(text)
    except ValueError as error:
        raise BadSettings(str(error)) from None


finds_the_proxy: Final = click.option(
    "--metrics-listen",
    "address",
    default=DEFAULT_METRICS_LISTEN,
    show_default=True,
    envvar=f"{PREFIX}METRICS_LISTEN",
    metavar="HOST:PORT",
    callback=_address,
    help="The running proxy's --metrics-listen.",
)
"""Gives a command the parameter `address`."""


def status_of(address: Address, *, history: bool = False) -> dict[str, Any]:
    try:
        return fetch_status(address, history=history)
    except OSError as error:
        raise click.ClickException(printable(str(error))) from None


def ask(address: Address, command: str, patience: float | None = _PATIENCE_SECONDS, **arguments: Any) -> Any:
    """The result of a command that has one. Pass any text in it through `printable`."""
    (result,) = follow(address, command, patience, **arguments)
    return result


def follow(
    address: Address, command: str, patience: float | None = _PATIENCE_SECONDS, **arguments: Any
) -> Iterator[Any]:
    """Each result of a command, waiting `patience` seconds for each. Any failure ends the program with 1."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            _connect(connection, address)
            # A proxy that refuses us has hung up already, and its reason is still there to read.
            with contextlib.suppress(ConnectionError):
                connection.sendall(encode(command=command, arguments=arguments))
            yield from _results(connection)
    except TimeoutError:
        raise click.ClickException(f"the proxy did not answer within {patience:g} s") from None
    except (ControlError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None


def _connect(connection: socket.socket, address: Address) -> None:
    proxy = f"the proxy at '{address.authority}'"
    match status_of(address).get("control_socket"):
        case {"id": str(socket_id), "uid": int(proxy_uid)} if re.fullmatch("[0-9a-f]{32}", socket_id):
            pass
        case _:
            raise ControlError(f"{proxy} has no control socket; it needs version 0.2.0 or later")
    try:
        connection.connect(socket_name(address.port, socket_id))
    except ConnectionRefusedError:
        raise ControlError(
            f"{proxy} has no control socket here; run this on its host and in its network, "
            "not through a forwarded port"
        ) from None
    _, uid = peer_of(connection)
    own_uid = os.geteuid()
    if uid in {ROOT, own_uid} - {uid_of_outsiders()}:
        return
    if uid != proxy_uid:
        # The proxy has just ended, and its name was free to take.
        raise ControlError(f"user {uid} holds the control socket of {proxy}, which runs as user {proxy_uid}")
    if own_uid != ROOT:
        raise ControlError(f"only the proxy's user ({uid}) and root may use this command")


def _results(connection: socket.socket) -> Iterator[Any]:
    with connection.makefile("rb") as lines, contextlib.suppress(ConnectionError, ValueError):
        while True:
            match json.loads(lines.readline(_MAX_MESSAGE_BYTES)):
                case {"result": result}:
                    yield result
                case {"error": error}:
                    raise ControlError(error)
                case {"done": True}:
                    return
    raise ControlError("the proxy hung up before the command ended; it may have stopped")
