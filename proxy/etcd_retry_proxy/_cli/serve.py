"""`etcd-retry-proxy serve`."""

import os
from collections.abc import Callable
from typing import Any

import click

from etcd_retry_proxy._cli.params import DURATION, PATH, SIZE, TEXT, BadSettings, OneLineErrors, Word
from etcd_retry_proxy._config.parsing import settings_from
from etcd_retry_proxy._config.settings import DEFAULT_LISTEN, DEFAULT_METRICS_LISTEN
from etcd_retry_proxy._serve import StartupError, serve
from etcd_retry_proxy._telemetry import logs

_PREFIX = "ETCD_RETRY_PROXY_"


def _flag(name: str, text: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    variable = _PREFIX + name.upper().replace("-", "_")
    return click.option(f"--{name}", help=text, envvar=variable, show_default=True, **options)


@click.command(
    "serve",
    cls=OneLineErrors,
    epilog=f"Each flag has an environment variable: {_PREFIX}ENDPOINTS, {_PREFIX}RETRY_WINDOW, and so on.",
)
@_flag(
    "endpoints",
    "etcd's client URLs, nearest first.",
    type=TEXT,
    multiple=True,
    required=True,
    metavar="URL,URL",
)
@_flag(
    "listen",
    "Where to serve etcd's API: http://, https:// or unix://. Repeatable.",
    type=TEXT,
    multiple=True,
    default=[DEFAULT_LISTEN],
    metavar="URL",
)
@_flag(
    "metrics-listen",
    "Where to serve /metrics, /livez, /readyz and /status.",
    default=DEFAULT_METRICS_LISTEN,
    metavar="HOST:PORT",
)
@_flag(
    "retry-window",
    "How long to hold a call that has no deadline or that asks for a leader; 0 is for ever.",
    type=DURATION,
    default="10s",
)
@_flag(
    "join-window",
    "How long a member's add or promotion waits its turn; 0 is for ever.",
    type=DURATION,
    default="5m",
)
@_flag(
    "drain-timeout", "How long calls in flight have to finish after SIGTERM.", type=DURATION, default="10s"
)
@_flag("max-request-bytes", "Refuse a larger request.", type=SIZE, default="16MiB")
@_flag(
    "max-held-calls",
    "Refuse a call when this many are waiting for a member, or for the proxy to catch up.",
    type=click.IntRange(min=1),
    default=4096,
    metavar="COUNT",
)
@_flag("max-held-bytes", "Refuse a call when the waiting ones hold this much.", type=SIZE, default="128MiB")
@_flag(
    "exactly-once",
    "Settle lost writes through receipts, which are keys that the proxy writes to etcd.",
    is_flag=True,
)
@_flag("receipt-prefix", "Where the receipts go.", default="/etcd-retry-proxy/", metavar="PREFIX")
@_flag("discover", "Also use the client URLs in etcd's member list.", is_flag=True)
@_flag("state-dir", "A folder in which --discover remembers the members.", type=PATH)
@_flag("cluster-id", "Serve only this cluster, not the one that most endpoints report.", metavar="HEX")
@_flag("cacert", "The CA bundle that verifies etcd.", type=PATH)
@_flag("cert", "The client certificate to show etcd.", type=PATH)
@_flag("key", "The key of --cert.", type=PATH)
@_flag("user", "The etcd user for the proxy's own probes and receipts.", metavar="NAME")
@_flag("password-file", f"A file with the password of --user. Or set {_PREFIX}PASSWORD.", type=PATH)
@_flag("cert-file", "The certificate of the https:// listeners.", type=PATH)
@_flag("key-file", "The key of --cert-file.", type=PATH)
@_flag("trusted-ca-file", "Require client certificates, and verify them with this CA bundle.", type=PATH)
@_flag(
    "allowed-cn",
    "With etcd auth on, let a caller with this common name and no token act as --cert. Repeatable.",
    type=TEXT,
    multiple=True,
    metavar="NAME",
)
@_flag(
    "allow-unauthenticated-clients",
    "Allow a TCP listener without client certificates beyond loopback, or together with --cert.",
    is_flag=True,
)
@_flag("log-format", "The format of the log on stderr.", type=Word(["text", "json"]), default="text")
@_flag(
    "log-level", "The least that is logged.", type=Word(["debug", "info", "warning", "error"]), default="info"
)
def command(log_format: str, log_level: str, **flags: Any) -> None:
    """Run the proxy."""
    try:
        settings = settings_from(flags, os.environ.get(f"{_PREFIX}PASSWORD", "").rstrip("\r\n"))
    except ValueError as error:
        raise BadSettings(str(error)) from None
    logs.configure(log_format, log_level)
    try:
        serve(settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
