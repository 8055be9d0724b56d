"""`etcd-retry-proxy check`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import click
from click.core import ParameterSource

from etcd_retry_proxy._check.files import check_folders
from etcd_retry_proxy._check.findings import Finding, Level, ok, problem, warning
from etcd_retry_proxy._check.pods import Pod, Sidecar, read_pods
from etcd_retry_proxy._check.reaching import check_reach
from etcd_retry_proxy._check.running import check_running
from etcd_retry_proxy._check.wiring import check_wiring
from etcd_retry_proxy._cli.flags import FLAGS, parse_flags, read_settings
from etcd_retry_proxy._cli.params import DURATION, PATH, BadSettings, OneLineErrors, printable
from etcd_retry_proxy._config.describing import describe
from etcd_retry_proxy._config.settings import Settings

_FILES: Final = (
    *("cacert", "cert", "key", "password_file"),
    *("cert_file", "key_file", "trusted_ca_file", "client_crl_file"),
)
_IN_THE_IMAGE: Final = ("/etc/ssl/certs/", "/usr/")
_COLOURS: Final = {Level.OK: "green", Level.WARNING: "yellow", Level.PROBLEM: "red"}


@click.command(
    "check", cls=OneLineErrors, params=list(FLAGS), short_help="Try serve's settings, and change nothing."
)
@click.option(
    "--manifest",
    type=PATH,
    help="Take the flags from each proxy in this Pod, workload or strategic patch; - is standard input.",
)
@click.option(
    "--running",
    type=DURATION,
    help="Also wait this long for a proxy with these settings to be ready at its --metrics-listen.",
)
@click.option(
    "--timeout", type=DURATION, default="5s", show_default=True, help="How long to wait for each answer."
)
@click.pass_context
def command(
    ctx: click.Context, /, manifest: Path | None, running: float | None, timeout: float, **flags: Any
) -> None:
    """Try the files and endpoints that `serve` would use, and print each problem with its fix.

    It changes nothing. It exits with 1 if there is a problem, and with 2 if its own flags are bad.
    """
    if not timeout:
        raise BadSettings("--timeout must be more than 0")
    if manifest is None:
        findings = _check_flags(read_settings(flags), timeout, running)
    elif given := [name for name in flags if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE]:
        raise BadSettings(f"--manifest gives every flag of `serve`; leave out --{given[0].replace('_', '-')}")
    else:
        findings = _check_manifest(manifest, timeout, running)

    problems = 0
    for finding in findings:
        problems += finding.level is Level.PROBLEM
        click.echo(click.style(f"{finding.level:<9}", _COLOURS[finding.level]) + printable(finding.text))
    if problems:
        raise click.ClickException(f"the check found {problems} problem{'s' * (problems > 1)}")
    click.echo("The check found no problem.")


def _check_flags(settings: Settings, timeout: float, running: float | None) -> Iterator[Finding]:
    yield from check_folders(settings)
    yield from check_reach(settings, timeout)
    yield from _check_running(settings, describe(settings), running)


def _check_manifest(manifest: Path, timeout: float, running: float | None) -> Iterator[Finding]:
    try:
        with click.open_file(manifest, "rb") as file:
            pods = read_pods(file.read(), dict(os.environ))
    except OSError as error:
        yield problem(f"--manifest '{manifest}' cannot be read: {error.strerror}")
    except ValueError as error:
        yield problem(f"--manifest '{manifest}' {error}")
    else:
        for pod in pods:
            yield from _check_pod(pod, timeout, running)


def _check_pod(pod: Pod, timeout: float, running: float | None) -> Iterator[Finding]:
    proxies = {}
    for sidecar in pod.sidecars:
        for source in sidecar.unresolved:
            yield warning(
                f"{sidecar.name} takes {source} from the cluster; if it matters, set it for `check`"
            )
        try:
            flags = parse_flags(sidecar.arguments, sidecar.environment)
            files = {name: flags[name] for name in _FILES if flags[name]}
            yield from _check_mounts(sidecar, files)
            located = {name: sidecar.locate(path) for name, path in files.items()}
            settings = proxies[sidecar.name] = read_settings(flags | located, sidecar.environment)
        except BadSettings as error:
            yield problem(f"{sidecar.name} would not start: {error.message}")
            continue
        yield ok(f"`serve` accepts the flags of {sidecar.name}")
        yield from check_reach(settings, timeout, pod.data_prefix)
        inside = {
            name.replace("_", "-"): str(path) for name, path in files.items() if hasattr(settings, name)
        }
        yield from _check_running(settings, describe(settings) | inside, running)
    if len(proxies) == len(pod.sidecars):
        yield from check_wiring(pod, proxies)


def _check_mounts(sidecar: Sidecar, files: dict[str, Path]) -> Iterator[Finding]:
    for name, path in files.items():
        if not sidecar.holds(path) and not str(path).startswith(_IN_THE_IMAGE):
            yield problem(f"--{name.replace('_', '-')} '{path}' is in no volume of {sidecar.name}; mount it")


def _check_running(settings: Settings, expected: dict[str, str], seconds: float | None) -> Iterator[Finding]:
    if seconds is not None and settings.metrics_listen is not None:
        yield check_running(settings.metrics_listen, expected, seconds)
