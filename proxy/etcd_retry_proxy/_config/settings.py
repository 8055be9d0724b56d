"""The settings of `serve`, checked against each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from etcd_retry_proxy._config.ciphers import check_cipher_suites
from etcd_retry_proxy._config.password import Secret
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._core.timing import Timing

DEFAULT_LISTEN = "http://127.0.0.1:23790"
DEFAULT_METRICS_LISTEN = "127.0.0.1:23791"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field for each flag, with its default. Durations are in seconds.

    Raises ValueError, whose message is one line that says what to change.
    """

    endpoints: tuple[Address, ...]
    listen: tuple[Address, ...] = ()
    metrics_listen: Address | None = None

    transport: Literal["native", "grpcio"] = "native"
    tls_min_version: Literal["TLS1.2", "TLS1.3"] = "TLS1.2"
    cipher_suites: tuple[str, ...] = ()
    tls_server_name: str | None = None

    retry_window: float = 10
    join_window: float = 300
    drain_timeout: float = 10
    max_request_bytes: int = 16 << 20
    max_held_calls: int = 4096
    max_held_bytes: int = 128 << 20

    exactly_once: bool = False
    receipt_prefix: str = "/etcd-retry-proxy/"
    discover: bool = False
    state_dir: Path | None = None
    cluster_id: int | None = None
    move_leader: bool = False

    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    user: str | None = None
    password: Secret | None = None

    cert_file: Path | None = None
    key_file: Path | None = None
    trusted_ca_file: Path | None = None
    client_crl_file: Path | None = None
    allowed_cn: frozenset[str] = frozenset()
    allow_unauthenticated_clients: bool = False

    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    slow_call: float = 1

    timing: Timing = field(default_factory=Timing)
    max_slots: int = 1024
    """These two have no flag."""
    warnings: tuple[str, ...] = ()
    """Likely mistakes in the environment, which do not stop the proxy."""

    def __post_init__(self) -> None:
        self._check_pairs()
        self._check_endpoints()
        self._check_listeners()
        self._check_tls()

    def _check_pairs(self) -> None:
        for flag, needed in (
            *(("cert", "key"), ("key", "cert"), ("cert_file", "key_file"), ("key_file", "cert_file")),
            ("trusted_ca_file", "cert_file"),
            *(("allowed_cn", "trusted_ca_file"), ("client_crl_file", "trusted_ca_file")),
        ):
            if getattr(self, flag) and not getattr(self, needed):
                raise ValueError(f"{_flag(flag)} is set but {_flag(needed)} is not; it needs both")
        if bool(self.user) != bool(self.password):
            raise ValueError(
                "--user and a password go together; use --password-file or ETCD_RETRY_PROXY_PASSWORD"
            )

    def _check_endpoints(self) -> None:
        if not self.endpoints:
            raise ValueError("--endpoints is empty; expected URL,URL such as http://127.0.0.1:2379")
        for endpoint in self.endpoints:
            if any(endpoint.reaches(listener) for listener in self.listen):
                raise ValueError(
                    f"'{endpoint}' is in both --endpoints and --listen; the proxy would call itself"
                )
            if endpoint.scheme == "http" and (self.cacert or self.cert):
                raise ValueError(f"'{endpoint}' is plaintext, but --cacert or --cert is set; use https://")

    def _check_listeners(self) -> None:
        if self.cert_file and not any(listener.scheme == "https" for listener in self.listen):
            raise ValueError("--cert-file is set but no --listen address is https://")
        for listener in self.listen:
            if listener.scheme == "https" and not self.cert_file:
                raise ValueError(f"--listen '{listener}' needs --cert-file and --key-file")
            checks_callers = listener.scheme == "unix" or (
                listener.scheme == "https" and self.trusted_ca_file
            )
            if checks_callers or self.allow_unauthenticated_clients:
                continue
            if risk := self._risk_of(listener):
                raise ValueError(
                    f"--listen '{listener}' would {risk}; use unix://, or https:// with --trusted-ca-file, "
                    "or pass --allow-unauthenticated-clients"
                )

    def _risk_of(self, open_listener: Address) -> str:
        """Who would get in that etcd itself keeps out."""
        if not open_listener.is_local:
            return "open etcd to the network"
        if self.cert:
            return "lend the --cert identity to every local process"
        if any(endpoint.scheme == "unix" for endpoint in self.endpoints):
            return "open etcd's unix socket to every local user"
        return ""

    def _check_tls(self) -> None:
        check_cipher_suites(self.cipher_suites)
        if self.transport == "grpcio":
            for name in ("tls_min_version", "cipher_suites"):
                if getattr(self, name) != getattr(Settings, name):
                    raise ValueError(
                        f"--transport grpcio cannot honour {_flag(name)}; use --transport native"
                    )
        if self.cipher_suites and self.tls_min_version == "TLS1.3":
            raise ValueError("--cipher-suites only applies to TLS1.2, which --tls-min-version rules out")
        if self.tls_server_name and not any(endpoint.scheme == "https" for endpoint in self.endpoints):
            raise ValueError("--tls-server-name is set but no --endpoints address is https://")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
