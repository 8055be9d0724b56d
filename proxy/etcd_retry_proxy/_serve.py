"""Puts the proxy together and runs it until a signal."""

import asyncio
import contextlib
import random
import resource
import signal
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import uvloop

from etcd_retry_proxy._calls.service import Proxy
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._control.commands import Commands, handlers_of
from etcd_retry_proxy._control.server import ControlServer
from etcd_retry_proxy._core.records import Levels
from etcd_retry_proxy._memory import keep_tidy
from etcd_retry_proxy._notify import feed_watchdog, notify
from etcd_retry_proxy._ports import Listener
from etcd_retry_proxy._telemetry.logs import log
from etcd_retry_proxy._telemetry.telemetry import Telemetry
from etcd_retry_proxy._transport import transport_of
from etcd_retry_proxy._transport.certificate_trial import CertificateTrial
from etcd_retry_proxy._transport.certificates import CertificateFiles
from etcd_retry_proxy._transport.names import look_up
from etcd_retry_proxy._transport.pem_files import TOWARD_CLIENTS, TOWARD_ETCD, PemFiles
from etcd_retry_proxy._waiting import first_of

if TYPE_CHECKING:
    from etcd_retry_proxy._gateway import Gateway


class StartupError(Exception):
    """Its message is one line for the user."""


class _Loop(uvloop.Loop):
    # uvloop's own clock moves in whole milliseconds, once per iteration. Probes are ordered by this one.
    time = staticmethod(time.monotonic)


class _HttpSide:
    """The gateway, loaded by the first HTTP/1.1 client: most proxies never see one."""

    def __init__(self, proxy: Proxy, settings: Settings) -> None:
        self._proxy = proxy
        self._settings = settings
        self._gateway: Gateway | None = None

    @property
    def connections(self) -> int:
        return 0 if self._gateway is None else self._gateway.connections

    def protocol(self, trusted: bool) -> asyncio.Protocol:
        if self._gateway is None:
            from etcd_retry_proxy._gateway import Gateway

            self._gateway = Gateway(self._proxy, self._settings)
        return self._gateway.protocol(trusted)

    def stop_accepting(self) -> None:
        if self._gateway is not None:
            self._gateway.stop_accepting()

    async def drain(self) -> None:
        if self._gateway is not None:
            await self._gateway.drain()

    async def close(self) -> None:
        if self._gateway is not None:
            await self._gateway.close()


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
    files: list[CertificateFiles] = []
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _read_again, files, settings)
    telemetry = Telemetry(settings)
    emit = telemetry.emit
    transport = transport_of(settings)
    poll_seconds = settings.timing.certificate_poll
    dial = partial(transport.dial, settings=settings)

    async with contextlib.AsyncExitStack() as stack:
        try:
            to_etcd = CertificateFiles(PemFiles.of(settings, *TOWARD_ETCD), emit, poll_seconds)
            to_clients = CertificateFiles(PemFiles.of(settings, *TOWARD_CLIENTS), emit, poll_seconds)
            if settings.cert_file and (why := await transport.why_unservable(to_clients.pem, settings)):
                raise ValueError(f"--cert-file '{settings.cert_file}': {why}")
            proxy = Proxy(
                settings, lambda address: dial(address, to_etcd.pem), emit, random.Random(), look_up
            )
            if address := settings.metrics_listen:
                control = ControlServer(handlers_of(Commands(proxy)))
                control_socket = await stack.enter_async_context(control.serving(address.port))
                stack.enter_context(telemetry.admin_port(address, control_socket))
            http = _HttpSide(proxy, settings)
            listener = transport.Listener(proxy, settings, lambda: to_clients.pem, http.protocol, emit)
            await listener.start()
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from None

        def levels() -> Levels:
            count = listener.connections
            return replace(
                proxy.levels(), open_connections=None if count is None else count + http.connections
            )

        async with asyncio.TaskGroup() as group:
            background = [
                group.create_task(job)
                for job in (
                    proxy.run(),
                    telemetry.run(levels),
                    keep_tidy(),
                    to_etcd.watch(CertificateTrial(telemetry.endpoints, dial)),
                    to_clients.watch(lambda _old, new: transport.why_unservable(new, settings)),
                    feed_watchdog(),
                )
            ]
            files += to_etcd, to_clients
            # Calls are held until etcd answers, so the clients may start whatever it does.
            notify("READY=1")
            await stop.wait()
            notify("STOPPING=1")
            stop.clear()
            log.info("draining calls in flight; a second signal stops at once")
            listener.stop_accepting()
            http.stop_accepting()
            await first_of(_drain(proxy, listener, http), stop.wait(), asyncio.sleep(settings.drain_timeout))
            await asyncio.gather(listener.close(), http.close())
            await proxy.tidy_up()
            for task in background:
                task.cancel()
        log.info("stopped")


def _read_again(files: list[CertificateFiles], settings: Settings) -> None:
    log.info("reading the certificate and password files again")
    for each in files:
        each.read_now()
    if settings.password and (why := settings.password.read_again()):
        log.warning("password not reloaded; keeping the last good one", error=why)


async def _drain(proxy: Proxy, listener: Listener, http: _HttpSide) -> None:
    await asyncio.gather(proxy.drain(), listener.drain())
    # Calls may have arrived meanwhile, and the last replies have yet to leave.
    await proxy.drain()
    await asyncio.gather(listener.drain(), http.drain())
