"""Flags and variables, as people type them."""

import re
from dataclasses import replace

import click
import pytest
from click.testing import CliRunner

from etcd_retry_proxy._cli import main, serve
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address

SUITE = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"


@pytest.fixture
def read(monkeypatch):
    """`read(*flags, **variables)`: the settings that `serve` would run with, or its error."""
    monkeypatch.setattr(serve.log, "configure", lambda *_: None)

    def invoke(*flags, **variables):
        taken = []
        monkeypatch.setattr(serve, "serve", taken.append)
        env = {f"ETCD_RETRY_PROXY_{name}": value for name, value in variables.items()}
        result = CliRunner().invoke(main, ["serve", *flags], env=env, catch_exceptions=False)
        if taken:
            return taken[0]
        assert result.exit_code == 2
        assert result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    return invoke


@pytest.mark.parametrize(
    "typed",
    [
        "http://one:2379,http://[::1]:2379",
        "one:2379,[::1]:2379",
        "HTTP://One:2379/,Http://[0:0:0:0:0:0:0:1]:2379/",
        "  one:2379 , [::1]:2379 , ",
        "one,[::1]",
        "one:2379\r\n[::1]:2379\r\n",
        "one:2379,,[::1]:2379,http://ONE:2379",
    ],
)
def test_endpoints_mean_the_same_however_they_are_typed(read, typed):
    clean = (Address("http", "one", 2379), Address("http", "::1", 2379))
    assert read("--endpoints", typed).endpoints == clean
    assert read(ENDPOINTS=typed).endpoints == clean


@pytest.mark.parametrize(
    "entry",
    [
        *("::1:2379", "a:2379 b:2379", "http://a:2379 http://b:2379", "a:2379;b:2379", "ftp://a:2379"),
        *("https://a", "a:0", "a:65536", "a:", ":2379", "2379", "10.0.0.256:2379", "[nope]:2379"),
        *("http://a:2379/v3", "http:/a:2379", "unix://relative", "a:２３７９", "unix:///" + "x" * 120),  # noqa: RUF001
    ],
)
def test_ambiguous_endpoint_is_quoted_with_the_expected_form(read, entry):
    error = read("--endpoints", f"good:2379,{entry}")
    assert repr(entry) in error
    assert "HOST:PORT" in error


def test_password_in_an_endpoint_is_not_echoed(read):
    error = read("--endpoints", "https://root:hunter2@a:2379")
    assert "--user" in error
    assert "hunter2" not in error


def test_endpoint_with_no_scheme_is_never_plaintext_beside_tls(read):
    assert {e.scheme for e in read("--endpoints=https://a:2379,b:2379").endpoints} == {"https"}
    assert {e.scheme for e in read("--endpoints=a:2379", "--cacert=ca.crt").endpoints} == {"https"}


def test_socket_path_keeps_its_case_and_spaces(read):
    settings = read(ENDPOINTS="a", LISTEN=" UNIX:///Run/My Dir/etcd.sock\r")
    assert settings.listen == (Address("unix", "/Run/My Dir/etcd.sock"),)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("500ms", 0.5), ("1m30s", 90), (" 1M 30S\r", 90), ("1.5h", 5400), ("0", 0)]
)
def test_durations_are_spelled_as_in_go(read, typed, seconds):
    assert read(ENDPOINTS="a", RETRY_WINDOW=typed).retry_window == seconds


@pytest.mark.parametrize("typed", ["10", "1m30", "-1s", "5mm", "1,5s", "soon", "1 0s"])
def test_ambiguous_duration_is_refused(read, typed):
    assert f"{typed!r} is not a duration" in read("--endpoints=a", f"--retry-window={typed}")


@pytest.mark.parametrize("typed", ["16MiB", "16Mi", " 16 mib\r", "16777216"])
def test_sizes_take_units(read, typed):
    assert read(ENDPOINTS="a", MAX_REQUEST_BYTES=typed).max_request_bytes == 16 << 20


@pytest.mark.parametrize("typed", ["1,024", "0", "-1", "3GiB", "big", "16 M B"])
def test_ambiguous_size_is_refused(read, typed):
    assert f"{typed!r} is not a size" in read("--endpoints=a", f"--max-held-bytes={typed}")


@pytest.mark.parametrize("typed", ["cdf818194e3a8c32", " 0xCDF818194E3A8C32\r", "14841639068965178418"])
def test_cluster_id_is_read_as_etcdctl_prints_it(read, typed):
    assert read(ENDPOINTS="a", CLUSTER_ID=typed).cluster_id == 0xCDF818194E3A8C32


def test_variables_from_a_crlf_file_mean_the_same(read):
    clean = {
        "ENDPOINTS": "a:2379",
        "METRICS_LISTEN": "127.0.0.1:9",
        "EXACTLY_ONCE": "TRUE",
        "DISCOVER": "1",
        "STATE_DIR": "/var/lib/x",
        "MAX_HELD_CALLS": "7",
        "LOG_FORMAT": "JSON",
        "RECEIPT_PREFIX": "/receipts",
        "USER": "probe",
        "PASSWORD": "pass word",
    }
    settings = read(**clean)
    assert (settings.exactly_once, settings.max_held_calls, settings.receipt_prefix) == (
        True,
        7,
        "/receipts/",
    )
    assert read(**{name: value + "\r" for name, value in clean.items()}) == settings


def test_tls_flags_are_spelled_as_for_etcd(read):
    settings = read(
        ENDPOINTS="a", CIPHER_SUITES=f" {SUITE.lower()} ,{SUITE},\r", TLS_SERVER_NAME=" Etcd.Local.\r"
    )
    assert (settings.cipher_suites, settings.tls_server_name) == ((SUITE,), "etcd.local")
    assert settings.endpoints[0].scheme == "https"
    assert read(ENDPOINTS="a", TLS_MIN_VERSION="tls1.3\r").tls_min_version == "TLS1.3"
    assert read(ENDPOINTS="a", TRANSPORT=" GRPCIO").transport == "grpcio"


def test_password_file_may_be_saved_by_any_editor(read, tmp_path):
    (tmp_path / "password").write_bytes("pässword\r\n".encode("utf-8-sig"))
    settings = read("--endpoints=a", "--user=probe", f"--password-file={tmp_path}/password")
    assert settings.password.get_secret_value() == "pässword"


def test_defaults_are_the_documented_ones_on_loopback(read):
    settings = read("--endpoints=a")
    assert all(address.is_local for address in (*settings.listen, settings.metrics_listen))
    assert replace(settings, listen=(), metrics_listen=None) == Settings(endpoints=settings.endpoints)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Missing option '--endpoints'"),
        (["--endpoints=,"], "--endpoints is empty"),
        (["--endpoints=localhost:23790"], "would call itself"),
        (["--endpoints=a", "--cert=c"], "--cert is set but --key is not"),
        (["--endpoints=a", "--user=u"], "--password-file"),
        (["--endpoints=http://a:2379", "--cacert=c"], "is plaintext"),
        (["--endpoints=a", "--listen=https://127.0.0.1:1"], "needs --cert-file"),
        (["--endpoints=a", "--listen=127.0.0.1"], "has no port"),
        (["--endpoints=a", "--receipt-prefix=/"], "would mix receipts with data"),
        (["--endpoints=a", "--cluster-id=xyz"], "is not a cluster ID"),
        (["--endpoints=a", "--transport=grpc"], "'native', 'grpcio'"),
        (["--endpoints=a", "--tls-min-version=TLS1.1"], "'TLS1.2', 'TLS1.3'"),
        (["--endpoints=a", "--transport=grpcio", "--tls-min-version=TLS1.3"], "honour --tls-min-version"),
        (["--endpoints=a", "--transport=grpcio", f"--cipher-suites={SUITE}"], "honour --cipher-suites"),
        (["--endpoints=a", "--tls-min-version=TLS1.3", f"--cipher-suites={SUITE}"], "only applies to TLS1.2"),
        (["--endpoints=a", "--tls-server-name=https://etcd:2379"], "is not a host's name"),
        (["--endpoints=http://a:2379", "--tls-server-name=etcd"], "no --endpoints address is https://"),
    ],
)
def test_bad_settings_say_what_to_change(read, flags, cause):
    assert cause in read(*flags)


def test_manual_lists_every_flag_with_its_default(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/flags.md").read_text()
    rows = dict(re.findall(r"^\| `(--[\w-]+)` \| (.*?) \|", manual, re.MULTILINE))
    options = [param for param in serve.command.params if isinstance(param, click.Option)]
    assert rows.keys() == {option.opts[0] for option in options}
    for option in options:
        assert option.envvar == "ETCD_RETRY_PROXY_" + option.name.upper()
        default = option.to_info_dict()["default"]
        if default and not option.is_flag:
            assert rows[option.opts[0]] == f"`{default[0] if option.multiple else default}`"


def test_help_and_version():
    assert re.fullmatch(
        r"etcd-retry-proxy, version \d[\d.]+\n(commit [0-9a-f]{7,}(-dirty)?\n)?",
        CliRunner().invoke(main, ["--version"]).output,
    )
    for command in main.list_commands(None):
        assert command in CliRunner().invoke(main, ["--help"]).output
        assert CliRunner().invoke(main, [command, "--help"]).output.startswith("Usage:")
