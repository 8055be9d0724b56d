"""`etcd-retry-proxy serve`."""

from typing import Any

import click

from etcd_retry_proxy._cli.flags import FLAGS, read_settings
from etcd_retry_proxy._cli.params import OneLineErrors
from etcd_retry_proxy._config.variables import PREFIX
from etcd_retry_proxy._serve import StartupError, serve
from etcd_retry_proxy._telemetry.logs import log


@click.command(
    "serve",
    cls=OneLineErrors,
    params=list(FLAGS),
    epilog=f"Each flag has an environment variable: {PREFIX}ENDPOINTS, {PREFIX}RETRY_WINDOW, and so on.",
)
def command(**flags: Any) -> None:
    """Run the proxy."""
    settings = read_settings(flags)
    log.configure(settings.log_format, settings.log_level)
    try:
        serve(settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
