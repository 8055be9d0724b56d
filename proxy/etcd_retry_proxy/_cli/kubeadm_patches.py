"""`etcd-retry-proxy kubeadm-patches`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Final

import click

from etcd_retry_proxy._cli.params import PATH
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN
from etcd_retry_proxy._core.address import Address, split_list
from etcd_retry_proxy._deploy import DeployError, patches, sidecar
from etcd_retry_proxy._deploy.manifest import Manifest

# The flags of `serve` that need no mount and do not clash with what the patches set.
_TUNING_FLAGS: Final = frozenset(
    {
        "--retry-window",
        "--join-window",
        "--drain-timeout",
        "--max-request-bytes",
        "--max-held-calls",
        "--max-held-bytes",
        "--receipt-prefix",
        "--log-format",
        "--log-level",
    }
)


def _matching(
    pattern: str, example: str
) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    """Checked here because the kubelet drops a static pod with one bad field, and the API goes with it."""

    def check(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value.strip(), re.ASCII):
            raise click.BadParameter(f"{value!r} is not valid; expected a form like {example}")
        return value and value.strip()

    return check


_IMAGE: Final = _matching(
    r"(([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:\d+)?/)?([a-z0-9][a-z0-9._-]*/)*[a-z0-9][a-z0-9._-]*"
    r"(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?",
    "HOST/etcd-retry-proxy:TAG, with the name in lower case",
)
_CPU: Final = _matching(r"\d+m|\d+(\.\d+)?", "250m or 1")
_MEMORY: Final = _matching(r"\d+(\.\d+)?[MG]i?", "256Mi or 1Gi")


def _metrics_address(ctx: click.Context, param: click.Parameter, value: str) -> Address:
    try:
        return parse_metrics_address(value)
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def _checked_tuning(ctx: click.Context, param: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
    """A mistyped flag would keep the sidecar, and so kube-apiserver, from starting."""
    if words:
        from etcd_retry_proxy._cli import serve

        params = [param for param in serve.command.params if _TUNING_FLAGS.intersection(param.opts)]
        try:
            click.Command("serve", params=params, add_help_option=False).make_context("serve", list(words))
        except click.UsageError as error:
            raise click.UsageError(
                f"{error.format_message()} After --, the patches take {', '.join(sorted(_TUNING_FLAGS))}."
            ) from error
    return words


@click.command(context_settings={"show_default": True})
@click.option("--image", callback=_IMAGE, help="The proxy's image, as this node can pull it. Required.")
@click.option(
    "--manifest",
    type=click.Path(path_type=Path),
    default="/etc/kubernetes/manifests/kube-apiserver.yaml",
    help="This node's static pod, patched or not. It is only read.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    default="/etc/kubernetes/patches",
    help="The folder for the patches.",
)
@click.option(
    "--endpoints",
    metavar="URL,URL",
    multiple=True,
    help="More members than the manifest names. With stacked etcd, list every control-plane node.",
)
@click.option(
    "--exactly-once", is_flag=True, help="Settle lost writes with receipts, which are keys in etcd."
)
@click.option("--mtls", is_flag=True, help="Serve on 127.0.0.1:23790 with mutual TLS, not on a unix socket.")
@click.option("--cert-file", type=PATH, help="With --mtls, what to serve with. [default: etcd's server.crt]")
@click.option("--key-file", type=PATH, help="The key of --cert-file.")
@click.option(
    "--mount-folders",
    is_flag=True,
    help="Mount the certificates' folders, for tools that renew by replacing files. Refused if they hold "
    "other private keys.",
)
@click.option(
    "--metrics-listen",
    metavar="HOST:PORT",
    default=DEFAULT_METRICS_LISTEN,
    callback=_metrics_address,
    help="Where to serve metrics and health. Prometheus in the cluster needs 0.0.0.0:23791.",
)
@click.option("--cpu-request", callback=_CPU, default="250m", help="The sidecar's CPU request.")
@click.option("--memory-request", callback=_MEMORY, default="256Mi", help="The sidecar's memory request.")
@click.option("--revert", is_flag=True, help="Write no patches; print the manifest without the sidecar.")
@click.argument("serve_flags", nargs=-1, metavar="[-- SERVE_FLAGS]", callback=_checked_tuning)
def command(
    *,
    image: str | None,
    manifest: Path,
    output: Path,
    endpoints: tuple[str, ...],
    exactly_once: bool,
    mtls: bool,
    cert_file: Path | None,
    key_file: Path | None,
    mount_folders: bool,
    metrics_listen: Address,
    cpu_request: str,
    memory_request: str,
    revert: bool,
    serve_flags: tuple[str, ...],
) -> None:
    """Write kubeadm patches that put the proxy beside this node's kube-apiserver.

    Nothing changes until kubeadm is run with them. Limits and log settings for `serve` go after `--`.
    """
    if (cert_file is None) != (key_file is None):
        raise click.UsageError("pass both --cert-file and --key-file, or neither")
    if cert_file and not mtls:
        raise click.UsageError("--cert-file is only used with --mtls")
    try:
        if revert:
            click.echo(patches.dump(Manifest.read(manifest).pod), nl=False)
            return
        if image is None:
            raise click.UsageError(
                "--image is required: build the Dockerfile and give the name you pushed it as"
            )
        options = sidecar.Options(
            image=image,
            other_members=tuple(entry for text in endpoints for entry in split_list(text)),
            mtls=mtls,
            serving_pair=(cert_file.absolute(), key_file.absolute()) if cert_file and key_file else None,
            mount_folders=mount_folders,
            metrics=metrics_listen,
            cpu=cpu_request,
            memory=memory_request,
            serve_flags=("--exactly-once", *serve_flags) if exactly_once else serve_flags,
        )
        files = patches.render(sidecar.plan(Manifest.read(manifest), options))
    except DeployError as error:
        raise click.ClickException(str(error)) from error

    if output.resolve() == manifest.resolve().parent:
        raise click.UsageError(
            "--output is the manifest's own folder, where the kubelet takes every file for a pod"
        )
    try:
        output.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (output / name).write_text(text, encoding="utf-8")
            click.echo(output / name)
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename or output}: {error.strerror}") from error
