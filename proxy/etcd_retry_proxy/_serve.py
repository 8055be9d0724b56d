"""Puts the proxy together and runs it until a signal."""

import asyncio
import contextlib
import random
import resource
import signal
import time
from functools import partial

import uvloop

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._memory import keep_tidy
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.telemetry import Telemetry
from etcd_retry_proxy._transport import transport_of
from etcd_retry_proxy._transport.certificate_trial import CertificateTrial
from etcd_retry_proxy._transport.certificates import CertificateFiles
from etcd_retry_proxy._transport.pem_files import PemFiles
from etcd_retry_proxy._waiting import first_of


class StartupError(Exception):
    """Its message is one line for the user."""


class _Loop(uvloop.Loop):
    # uvloop's own clock moves in whole milliseconds, once per iteration. Probes are ordered by this one.
    time = staticmethod(time.monotonic)


def serve(settings: Settings) -> None:
    # kube-apiserver opens a connection for each resource, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    telemetry = Telemetry(settings)
    emit = telemetry.emit
    transport = transport_of(settings)
    dial = partial(transport.dial, settings=settings)

    with contextlib.ExitStack() as stack:
        try:
            to_etcd = CertificateFiles(PemFiles.of(settings, "cacert", "cert"), emit)
            to_clients = CertificateFiles(PemFiles.of(settings, "trusted_ca_file", "cert_file"), emit)
            proxy = Proxy(settings, lambda address: dial(address, to_etcd.pem), emit, random.Random())
            stack.enter_context(telemetry.admin_port())
            listener = transport.Listener(proxy, settings, lambda: to_clients.pem)
            await listener.start()
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from None

        async with asyncio.TaskGroup() as group:
            background = [
                group.create_task(job)
                for job in (
                    proxy.run(),
                    telemetry.run(proxy.levels),
                    keep_tidy(),
                    to_etcd.watch(CertificateTrial(telemetry.endpoints, dial)),
                    to_clients.watch(),
                )
            ]
            await stop.wait()
            stop.clear()
            log.info("draining calls in flight; a second signal stops at once")
            listener.stop_accepting()
            await first_of(proxy.drain(), stop.wait(), asyncio.sleep(settings.drain_timeout))
            await listener.close()
            await proxy.remove_slots()
            for task in background:
                task.cancel()
        log.info("stopped")
