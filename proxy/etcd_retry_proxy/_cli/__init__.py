"""The command line."""

import gc
import importlib
import os

import click

from etcd_retry_proxy._version import COMMIT, VERSION

_COMMANDS = (
    "serve",
    "check",
    "status",
    "top",
    "accept",
    "drain",
    "undrain",
    "kubeadm-patches",
    "demo",
    "drill",
)
_OBJECTS_OF_A_START = 100_000


class _Commands(click.Group):
    """Imports a command only when it runs, so that the sidecar does not carry the others in memory."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # gRPC reads these once, on import. Its own log would break ours, which already says why a dial fails.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        # Imports make many objects and little garbage, and kube-apiserver waits while the proxy starts.
        gc.set_threshold(_OBJECTS_OF_A_START)
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(
    VERSION, message=f"etcd-retry-proxy, version {VERSION}" + (f"\ncommit {COMMIT}" if COMMIT else "")
)
def main() -> None:
    """Serve etcd's API on localhost, and hide leader changes, lost members and learners from its clients."""
