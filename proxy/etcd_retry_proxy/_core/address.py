"""Addresses as people type them, read into one canonical form."""

import ipaddress
import re
from dataclasses import dataclass, replace

ETCD_CLIENT_PORT = 2379

_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w-][\w.-]*))(?::(?P<port>\d{1,5}))?",
    re.ASCII | re.IGNORECASE,
)
_UNIX_PATH_MAX_BYTES = 107


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    """`http`, `https` or `unix`."""
    host: str
    """A name, an IP address without brackets, or a socket's path."""
    port: int = 0
    ip: str = ""
    """If set, only this one of the name's addresses is dialled. The certificate must still hold the name."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}" + (f"/{self.ip}" if self.ip else "")

    @property
    def is_name(self) -> bool:
        return self.scheme != "unix" and _ip(self.host) is None

    @property
    def authority(self) -> str:
        if self.scheme == "unix":
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        ip = _ip(self.host)
        return self.scheme == "unix" or self.host == "localhost" or (ip is not None and ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def reaches(self, listener: "Address") -> bool:
        """Whether dialling this address would connect to that listener of ours."""
        hosts = {"127.0.0.1" if host == "localhost" else host for host in (self.host, listener.host)}
        return self.port == listener.port and (len(hosts) == 1 or (listener.is_wildcard and self.is_local))


def split_list(text: str) -> list[str]:
    """The entries of a list written with commas, line breaks or both."""
    return [entry for part in re.split(r"[,\r\n]", text) if (entry := part.strip())]


def parse_endpoint(text: str, *, tls: bool = False) -> Address:
    """Read a member's address. With no scheme it is `https` if `tls`; with neither, the port is etcd's."""
    return _parse(text, "https" if tls else "http", ETCD_CLIENT_PORT)


def parse_shown(text: str, *, tls: bool = False) -> Address:
    """Read an endpoint as the proxy shows it, where `NAME:PORT/IP` is one address of a name."""
    name, _, last = text.strip().rstrip("/").rpartition("/")
    if (ip := _ip(last)) and name.rpartition(":")[2].isdigit() and not name.lower().startswith("unix:"):
        return replace(parse_endpoint(name, tls=tls), ip=str(ip))
    return parse_endpoint(text, tls=tls)


def parse_listener(text: str, *, tls: bool = False) -> Address:
    return _parse(text, "https" if tls else "http", None)


def _parse(text: str, default_scheme: str, default_port: int | None) -> Address:
    def invalid(cause: str) -> ValueError:
        return ValueError(
            f"{text!r} {cause}; expected [http://|https://]HOST:PORT (IPv6 as [::1]:2379) or unix:///PATH"
        )

    entry = text.strip()
    if entry.lower().startswith("unix:"):
        path = entry[len("unix:") :].removeprefix("//").rstrip("/")
        if not path.startswith("/"):
            raise invalid("has no absolute socket path")
        if len(path.encode()) > _UNIX_PATH_MAX_BYTES:
            raise invalid(f"has a path longer than the {_UNIX_PATH_MAX_BYTES} bytes that a socket allows")
        return Address("unix", path)

    if "@" in entry:
        # Quoting the entry would print a password.
        raise ValueError(f"the address of {entry.rpartition('@')[2]!r} holds a user name; pass it as --user")
    scheme, has_scheme, rest = entry.rpartition("://")
    scheme = scheme.lower() if has_scheme else default_scheme
    if scheme not in ("http", "https"):
        raise invalid("has an unknown scheme, or lacks a comma")
    match = _HOST_AND_PORT.fullmatch(rest.rstrip("/"))
    if match is None:
        raise invalid("is not a host and a port")

    host = match["ipv6"] or match["name"].lower()
    if ip := _ip(host):
        host = str(ip)
    elif match["ipv6"] or host.replace(".", "").isdigit():
        raise invalid("has no valid host")
    # `https://etcd.example` could mean 443 as well as 2379.
    port = int(match["port"]) if match["port"] else None if has_scheme else default_port
    if port is None:
        raise invalid("has no port")
    if not 0 < port < 65536:
        raise invalid("has a port outside 1 to 65535")
    return Address(scheme, host, port)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
