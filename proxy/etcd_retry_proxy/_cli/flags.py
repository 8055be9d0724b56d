"""The flags of `serve`, which `check` takes too. Their defaults are those of `Settings`."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Final, get_args

import click

from etcd_retry_proxy._cli.params import DURATION, PATH, SIZE, TEXT, BadSettings, OneLineErrors, Word
from etcd_retry_proxy._config.describing import spell
from etcd_retry_proxy._config.parsing import settings_from
from etcd_retry_proxy._config.settings import DEFAULT_LISTEN, DEFAULT_METRICS_LISTEN, Settings
from etcd_retry_proxy._config.variables import PREFIX, unknown_variables

PASSWORD_VARIABLE: Final = f"{PREFIX}PASSWORD"


def _flag(name: str, text: str, **options: Any) -> click.Option:
    field = name.replace("-", "_")
    if default := getattr(Settings, field, None):
        options["default"] = spell(field, default)
    return click.Option([f"--{name}"], help=text, envvar=PREFIX + field.upper(), show_default=True, **options)


def _list(name: str, text: str, **options: Any) -> click.Option:
    return _flag(name, text, type=TEXT, multiple=True, **options)


def _word(name: str, text: str) -> click.Option:
    return _flag(name, text, type=Word(get_args(Settings.__annotations__[name.replace("-", "_")])))


FLAGS: Final = (
    _list("endpoints", "etcd's client URLs, nearest first. Required.", metavar="URL,URL"),
    _list(
        "listen",
        "Where to serve etcd's API: http://, https:// or unix://. Repeatable.",
        default=[DEFAULT_LISTEN],
        metavar="URL",
    ),
    _flag(
        "metrics-listen",
        "Where to serve /metrics, /livez, /readyz and /status.",
        default=DEFAULT_METRICS_LISTEN,
        metavar="HOST:PORT",
    ),
    _flag(
        "retry-window",
        "How long to hold a call that has no deadline or that asks for a leader; 0 is for ever.",
        type=DURATION,
    ),
    _flag(
        "join-window", "How long a member's add or promotion waits its turn; 0 is for ever.", type=DURATION
    ),
    _flag("drain-timeout", "How long calls in flight have to finish after SIGTERM.", type=DURATION),
    _flag("max-request-bytes", "Refuse a larger request.", type=SIZE),
    _flag(
        "max-held-calls",
        "Refuse a call when this many are waiting for a member, or for the proxy to catch up.",
        type=click.IntRange(min=1),
        metavar="COUNT",
    ),
    _flag("max-held-bytes", "Refuse a call when the waiting ones hold this much.", type=SIZE),
    _flag(
        "exactly-once",
        "Settle lost writes through receipts, which are keys that the proxy writes to etcd.",
        is_flag=True,
    ),
    _flag("receipt-prefix", "Where the receipts go.", metavar="PREFIX"),
    _flag("discover", "Also use the client URLs in etcd's member list.", is_flag=True),
    _flag(
        "state-dir",
        "A folder in which to remember the served history, and the discovered members.",
        type=PATH,
    ),
    _flag(
        "move-leader", "Ask a leader that is stalled or slow to hand over to a healthy member.", is_flag=True
    ),
    _flag("cluster-id", "Serve only this cluster, not the one that most endpoints report.", metavar="HEX"),
    _flag("cacert", "The CA bundle that verifies etcd.", type=PATH),
    _flag("cert", "The client certificate to show etcd.", type=PATH),
    _flag("key", "The key of --cert.", type=PATH),
    _flag("user", "The etcd user for the proxy's own probes and receipts.", metavar="NAME"),
    _flag("password-file", f"A file with the password of --user. Or set {PASSWORD_VARIABLE}.", type=PATH),
    _flag("cert-file", "The certificate of the https:// listeners.", type=PATH),
    _flag("key-file", "The key of --cert-file.", type=PATH),
    _flag("trusted-ca-file", "Require client certificates, and verify them with this CA bundle.", type=PATH),
    _flag("client-crl-file", "Refuse the client certificates in this revocation list.", type=PATH),
    _list(
        "allowed-cn",
        "With etcd auth on, let a caller with this common name and no token act as --cert. Repeatable.",
        metavar="NAME",
    ),
    _flag(
        "allow-unauthenticated-clients",
        "Allow a TCP listener without client certificates where it would let in more callers than etcd does.",
        is_flag=True,
    ),
    _word("tls-min-version", "The oldest TLS version to speak, to etcd and to clients."),
    _list("cipher-suites", "The TLS 1.2 cipher suites to allow, by etcd's names.", metavar="NAME,NAME"),
    _flag("tls-server-name", "The name that etcd's certificates hold, if not their hosts'.", metavar="NAME"),
    _word("transport", "The HTTP/2 implementation."),
    _word("log-format", "The format of the log on stderr."),
    _word("log-level", "The least that is logged. debug adds a line for each call."),
    _flag("slow-call", "Log a call that takes longer than this; 0 is never.", type=DURATION),
)


def read_settings(flags: dict[str, Any], environment: Mapping[str, str] = os.environ) -> Settings:
    """Check what click has parsed. Raises BadSettings."""
    if not flags["endpoints"]:
        raise BadSettings("Missing option '--endpoints'.")
    known = {PASSWORD_VARIABLE, *(str(flag.envvar) for flag in FLAGS)}
    flags = flags | {"warnings": unknown_variables(environment, known)}
    try:
        return settings_from(flags, environment.get(PASSWORD_VARIABLE, "").rstrip("\r\n"))
    except ValueError as error:
        raise BadSettings(str(error)) from None


def parse_flags(arguments: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """Parse another process's arguments and variables, ignoring our own variables. Raises BadSettings."""
    options: list[click.Parameter] = []
    variables = {}
    for flag in FLAGS:
        options.append(option := copy.copy(flag))
        option.envvar = None
        if value := environment.get(str(flag.envvar)):
            variables[flag.name] = [value] if flag.multiple else value
    command = OneLineErrors("serve", params=options, add_help_option=False)
    return command.make_context("serve", list(arguments), default_map=variables).params


def settings_of(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    """What `serve` would run with, given these arguments and variables. Raises BadSettings as it would."""
    return read_settings(parse_flags(arguments, environment), environment)
