"""`etcd-retry-proxy kubeadm-patches`."""

import asyncio
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import click
from click.core import ParameterSource

from etcd_retry_proxy._cli.flags import FLAGS, settings_of
from etcd_retry_proxy._cli.params import PATH, BadSettings
from etcd_retry_proxy._config.parsing import parse_metrics_address
from etcd_retry_proxy._config.settings import DEFAULT_METRICS_LISTEN, Settings
from etcd_retry_proxy._core.address import Address, split_list
from etcd_retry_proxy._deploy import DeployError, first_node, local_etcd, patches, ports, sidecar
from etcd_retry_proxy._deploy.manifest import Manifest, Object, read_pod, sidecars_of
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import transport_of
from etcd_retry_proxy._transport.pem_files import TOWARD_CLIENTS, TOWARD_ETCD, PemFiles

# The flags of `serve` that need no mount and do not clash with what the patches set.
_TUNING_FLAGS: Final = frozenset(
    {
        "--retry-window",
        "--join-window",
        "--drain-timeout",
        "--max-request-bytes",
        "--max-held-calls",
        "--max-held-bytes",
        "--exactly-once",
        "--receipt-prefix",
        "--move-leader",
        "--cluster-id",
        "--tls-min-version",
        "--cipher-suites",
        "--tls-server-name",
        "--transport",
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


def _split_tuning(words: tuple[str, ...]) -> tuple[tuple[str, ...], str | None]:
    """The flags after `--` for every sidecar, and the value of `--cluster-id`, which is for one of them."""
    params: list[click.Parameter] = [flag for flag in FLAGS if _TUNING_FLAGS.intersection(flag.opts)]
    try:
        click.Command("serve", params=params, add_help_option=False).make_context("serve", list(words))
    except click.UsageError as error:
        raise click.UsageError(
            f"{error.format_message()} After --, the patches take {', '.join(sorted(_TUNING_FLAGS))}."
        ) from error
    kept, cluster_id = [], None
    remaining = iter(words)
    for word in remaining:
        flag, has_value, value = word.partition("=")
        if flag == "--cluster-id":
            cluster_id = value if has_value else next(remaining)
        else:
            kept.append(word)
    return tuple(kept), cluster_id


@click.command(context_settings={"show_default": True})
@click.option("--image", callback=_IMAGE, help="The proxy's image, as this node can pull it. Required.")
@click.option(
    "--manifest",
    type=click.Path(path_type=Path),
    default="/etc/kubernetes/manifests/kube-apiserver.yaml",
    help="This node's static pod, patched or not.",
)
@click.option("--before-init", is_flag=True, help="Read no manifest: `kubeadm init` has not run yet.")
@click.option(
    "--kubeadm-config", type=PATH, help="The file for `kubeadm init --config`. Implies --before-init."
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
@click.option(
    "--replicas",
    type=click.IntRange(1, 4),
    default=1,
    help="How many proxies to run for each etcd cluster. With 2, the API outlives the crash of one.",
)
@click.option("--move-leader", is_flag=True, help="Move the lead off a member that is stalled or slow.")
@click.option("--cluster-id", metavar="HEX", help="Serve only the etcd cluster that has this ID.")
@click.option("--mtls", is_flag=True, help="Serve on 127.0.0.1:23790 with mutual TLS, not on a unix socket.")
@click.option("--cert-file", type=PATH, help="With --mtls, what to serve with. [default: etcd's server.crt]")
@click.option("--key-file", type=PATH, help="The key of --cert-file.")
@click.option(
    "--client-crl-file",
    type=PATH,
    help="With --mtls, the list of revoked client certificates. [default: that of this node's etcd]",
)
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
@click.option("--memory-request", callback=_MEMORY, default="192Mi", help="The sidecar's memory request.")
@click.option("--revert", is_flag=True, help="Write no patches; print the manifest without the sidecar.")
@click.option("--in-place", is_flag=True, help="With --revert, replace the manifest, which keeps its mode.")
@click.argument("serve_flags", nargs=-1, metavar="[-- SERVE_FLAGS]")
def command(*, manifest: Path, output: Path, revert: bool, in_place: bool, **flags: Any) -> None:
    """Write kubeadm patches that put the proxy beside kube-apiserver. One folder fits every node.

    Nothing changes until kubeadm is run with them. Limits, TLS and log settings for `serve` go after `--`.
    """
    _check_combination(click.get_current_context())
    try:
        if revert and in_place:
            _revert_in_place(manifest)
        elif revert:
            click.echo(patches.dump(Manifest.read(manifest).pod), nl=False)
        else:
            _write(_patches(manifest, **flags), output, manifest)
    except DeployError as error:
        raise click.ClickException(str(error)) from error


def _check_combination(ctx: click.Context) -> None:
    given = {
        param.opts[0]
        for param in ctx.command.params
        if ctx.get_parameter_source(str(param.name)) is ParameterSource.COMMANDLINE
    }
    if ("--cert-file" in given) != ("--key-file" in given):
        raise click.UsageError("pass both --cert-file and --key-file, or neither")
    for flag, needed in (
        ("--cert-file", "--mtls"),
        ("--client-crl-file", "--mtls"),
        ("--in-place", "--revert"),
    ):
        if flag in given and needed not in given:
            raise click.UsageError(f"{flag} is only used with {needed}")


def _patches(
    path: Path,
    *,
    image: str | None,
    before_init: bool,
    kubeadm_config: Path | None,
    endpoints: tuple[str, ...],
    exactly_once: bool,
    move_leader: bool,
    replicas: int,
    cluster_id: str | None,
    mtls: bool,
    cert_file: Path | None,
    key_file: Path | None,
    client_crl_file: Path | None,
    mount_folders: bool,
    metrics_listen: Address,
    cpu_request: str,
    memory_request: str,
    serve_flags: tuple[str, ...],
) -> dict[str, str]:
    if image is None:
        raise click.UsageError("--image is required: build the Dockerfile and give the name you pushed it as")
    tuning, late_cluster_id = _split_tuning(serve_flags)
    before_init = before_init or kubeadm_config is not None
    if mtls and client_crl_file is None:
        client_crl_file = (
            first_node.expected_revocation_list(kubeadm_config)
            if before_init
            else local_etcd.revocation_list(path)
        )
    options = sidecar.Options(
        image=image,
        replicas=replicas,
        other_members=tuple(entry for text in endpoints for entry in split_list(text)),
        mtls=mtls,
        serving_pair=(cert_file.absolute(), key_file.absolute()) if cert_file and key_file else None,
        revocation_list=client_crl_file and client_crl_file.absolute(),
        mount_folders=mount_folders,
        metrics=metrics_listen,
        cpu=cpu_request,
        memory=memory_request,
        cluster_id=cluster_id if late_cluster_id is None else late_cluster_id,
        serve_flags=(*["--exactly-once"] * exactly_once, *["--move-leader"] * move_leader, *tuning),
        before_init=before_init,
    )
    manifest = first_node.expected_manifest(kubeadm_config) if options.before_init else _read_manifest(path)
    change = sidecar.plan(manifest, options)

    # A sidecar that does not start takes kube-apiserver with it.
    settings = {container["name"]: _settings(container) for container in change.sidecars}
    ports.check_distinct(settings, manifest)
    # Before `kubeadm init`, this need not be the node.
    if not options.before_init:
        ports.check_free(settings.values(), sidecars_of(read_pod(path)))
    if not (metrics_listen.is_local or metrics_listen.is_wildcard):
        click.echo(
            f"warning: these patches fit only the node that has the address {metrics_listen.host}; "
            f"--metrics-listen 0.0.0.0:{metrics_listen.port} would fit them all",
            err=True,
        )
    return patches.render(change)


def _read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.read(path)
    except DeployError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise DeployError(f"{error}; if `kubeadm init` has not run yet, pass --before-init") from error
        raise


def _settings(container: Object) -> Settings:
    _program, _serve, *arguments = container["command"]
    try:
        settings = settings_of(arguments, {})
        served = Pem()
        for files in PemFiles.of(settings, *TOWARD_ETCD, *TOWARD_CLIENTS):
            # Only before `kubeadm init` can one be missing.
            if all(path.exists() for path in (files.certificates, files.key) if path):
                material = files.parse(*files.read())
                served = material.put_in(served) if files.role in TOWARD_CLIENTS else served
        if served.cert and (why := asyncio.run(transport_of(settings).why_unservable(served, settings))):
            raise ValueError(f"--cert-file '{settings.cert_file}': {why}")
    except (BadSettings, ValueError) as error:
        raise DeployError(f"the sidecar {container['name']} would not start: {error}") from error
    return settings


def _write(files: dict[str, str], output: Path, manifest: Path) -> None:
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
        raise DeployError(f"cannot write {error.filename or output}: {error.strerror}") from error


def _revert_in_place(manifest: Path) -> None:
    if not sidecars_of(read_pod(manifest)):
        click.echo(f"{manifest} has no sidecar, so it is left as it is")
        return
    text = patches.dump(Manifest.read(manifest).pod)
    target = manifest.resolve()
    try:
        # The kubelet must never see half a manifest, and it skips names that start with a dot.
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            new = Path(folder, target.name)
            with new.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.chown(new, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, new)
            new.replace(target)
    except OSError as error:
        raise DeployError(f"cannot replace {manifest}: {error.strerror}") from error
    click.echo(f"took the sidecar out of {manifest}; delete its patches too, or kubeadm will put it back")
