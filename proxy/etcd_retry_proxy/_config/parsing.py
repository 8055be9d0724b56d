"""Turns the text of flags into `Settings`."""

import contextlib
import ipaddress
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from etcd_retry_proxy._config.password import Secret
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address, parse_endpoint, parse_listener, split_list


def settings_from(flags: dict[str, Any], password: str | None) -> Settings:
    """Raises ValueError, whose message is one line that says what to change."""
    flags = dict(flags)
    # As with etcdctl, an address with no scheme is TLS if there are TLS flags, or if its neighbours are.
    named_tls = any("https://" in entry.lower() for entry in flags["endpoints"])
    tls = named_tls or bool(flags["cacert"] or flags["cert"] or (flags["tls_server_name"] or "").strip())
    flags["endpoints"] = _addresses("--endpoints", flags["endpoints"], parse_endpoint, tls=tls)
    flags["listen"] = _addresses("--listen", flags["listen"], parse_listener, tls=bool(flags["cert_file"]))
    if not flags["listen"]:
        raise ValueError("--listen is empty; expected a URL such as http://127.0.0.1:23790")
    flags["metrics_listen"] = parse_metrics_address(flags["metrics_listen"])
    flags["allowed_cn"] = frozenset(name for entry in flags["allowed_cn"] for name in split_list(entry))
    flags["cluster_id"] = _cluster_id(flags["cluster_id"])
    flags["receipt_prefix"] = _prefix(flags["receipt_prefix"])
    flags["user"], flags["password"] = _credentials(flags["user"], flags.pop("password_file"), password)
    flags["cipher_suites"] = _cipher_suites(flags["cipher_suites"])
    flags["tls_server_name"] = _server_name(flags["tls_server_name"])
    return Settings(**flags)


def parse_metrics_address(text: str) -> Address:
    addresses = _addresses("--metrics-listen", [text], parse_listener, tls=False)
    if len(addresses) != 1 or addresses[0].scheme != "http":
        raise ValueError(f"--metrics-listen: {text!r} is not one plain HTTP address; expected HOST:PORT")
    return addresses[0]


def _addresses(
    flag: str, values: Iterable[str], parse: Callable[..., Address], *, tls: bool
) -> tuple[Address, ...]:
    try:
        return tuple(dict.fromkeys(parse(entry, tls=tls) for value in values for entry in split_list(value)))
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


def _cluster_id(text: str | None) -> int | None:
    if text is None:
        return None
    digits = text.strip().lower().removeprefix("0x")
    # `etcdctl -w json` prints it in decimal, which is all but always too long to be hexadecimal.
    if re.fullmatch(r"[0-9]{17,20}", digits) and 0 < int(digits) < 2**64:
        return int(digits)
    if not re.fullmatch(r"[0-9a-f]{1,16}", digits) or not int(digits, 16):
        raise ValueError(
            f"--cluster-id: {text!r} is not a cluster ID; expected hexadecimal, such as cdf818194e3a8c32"
        )
    return int(digits, 16)


def _cipher_suites(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.upper() for value in values for name in split_list(value)))


def _server_name(text: str | None) -> str | None:
    name = (text or "").strip().lower().removesuffix(".")
    if not name:
        return None
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name.strip("[]")))
    if len(name) > 253 or not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", name, re.ASCII):
        raise ValueError(f"--tls-server-name: {text!r} is not a host's name; expected one like etcd.example")
    return name


def _prefix(text: str) -> str:
    prefix = text.strip().rstrip("/") + "/"
    if prefix == "/" or prefix.startswith("/registry/"):
        raise ValueError(
            f"--receipt-prefix: {text!r} would mix receipts with data; expected one like /etcd-retry-proxy/"
        )
    return prefix


def _credentials(
    user: str | None, file: Path | None, password: str | None
) -> tuple[str | None, Secret | None]:
    name, _, inline = (user or "").strip().partition(":")
    if sum(map(bool, (inline, file, password))) > 1:
        raise ValueError(
            "the password is given twice; keep one of --password-file, its variable and NAME:PASSWORD"
        )
    if file is not None:
        secret = Secret("", file)
        if why := secret.read_again():
            raise ValueError(why)
        return name or None, secret
    password = inline or password
    return name or None, Secret(password) if password else None
