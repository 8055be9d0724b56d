"""From a member's name to a connection: looking the name up, and racing its addresses."""

import asyncio
import concurrent.futures
import contextlib
import math
import random
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from etcd_retry_proxy._core.address import Address

T = TypeVar("T")

# How long a dial that has earlier addresses waits for fresh ones.
_FRESH_SECONDS: Final = 0.1
# RFC 8305's Connection Attempt Delay.
_HEAD_START_SECONDS: Final = 0.25


class DialError(Exception):
    """Its message names the cause."""


@dataclass(frozen=True, slots=True)
class Place:
    """One of the addresses that a member's name stands for."""

    family: socket.AddressFamily
    where: Any


class _Name:
    """Has at most one look-up in flight, which outlives the dials that wait for it.

    Each runs on a thread of its own. A look-up cannot be cancelled, so a few that hang would fill a pool.
    """

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._answered: concurrent.futures.Future[None] | None = None
        self._asked_at = -math.inf
        self.places: list[Place] = []
        """The last good answer."""
        self.failure = ""
        """Why the latest look-up gave none."""

    async def refresh(self, timeout: float) -> None:
        if self._answered is None or self._answered.done():
            answered = concurrent.futures.Future[None]()
            answered.set_running_or_notify_cancel()  # So that no waiter can cancel it for the others.
            try:
                threading.Thread(target=self._look_up, args=(answered,), name="dns", daemon=True).start()
            except RuntimeError as error:
                self.failure = str(error)
                return
            self._answered, self._asked_at = answered, time.monotonic()
        patience = self._asked_at + _FRESH_SECONDS - time.monotonic() if self.places else timeout
        if patience > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._answered), patience)

    def _look_up(self, answered: concurrent.futures.Future[None]) -> None:
        try:
            self.places, self.failure = _places_of(self._host, self._port), ""
        except (OSError, UnicodeError) as error:
            self.failure = getattr(error, "strerror", None) or str(error)
        finally:
            answered.set_result(None)


# The resolver belongs to the process, so every link in it shares these.
_names: Final[dict[tuple[str, int], _Name]] = {}


async def _refreshed(address: Address, timeout: float) -> _Name:
    name = _names.setdefault((address.host, address.port), _Name(address.host, address.port))
    await name.refresh(timeout)
    return name


async def look_up(address: Address, timeout: float) -> list[str]:
    """See `_ports.LookUp`."""
    places = (await _refreshed(address, timeout)).places
    numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
    return sorted({socket.getnameinfo(place.where, numeric)[0] for place in places})


async def reach(
    address: Address,
    timeout: float,
    attempt: Callable[[Place], Coroutine[Any, Any, T]],
    discard: Callable[[T], object],
) -> tuple[T, Place]:
    """The first `attempt` that works on one of the address's places. Raises DialError, as `attempt` does.

    The look-up and the attempts have `timeout` each. An attempt that works too late goes to `discard`.
    """
    if address.scheme == "unix":
        return await _race([Place(socket.AF_UNIX, address.host)], timeout, attempt, discard)
    try:
        literal = _places_of(address.ip or address.host, address.port, socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        pass
    else:
        return await _race(literal, timeout, attempt, discard)

    name = await _refreshed(address, timeout)
    unknown = f"cannot look up the name '{address.host}'"
    if not (places := name.places):
        raise DialError(f"{unknown}: {name.failure or f'no answer from DNS within {timeout:g} s'}")
    try:
        # Dialling a name again must be able to reach another of its addresses.
        return await _race(random.sample(places, len(places)), timeout, attempt, discard)
    except DialError as error:
        if name.failure:
            raise DialError(f"{unknown}: {name.failure}; at its last address: {error}") from None
        raise


async def connect(place: Place) -> socket.socket:
    """There is no TCP keepalive, since no timer may close a link."""
    sock = socket.socket(place.family)
    try:
        sock.setblocking(False)
        if place.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(sock, place.where)
    except BaseException:
        sock.close()
        raise
    return sock


def _places_of(host: str, port: int, flags: int = 0) -> list[Place]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
    return list({Place(family, where) for family, _, _, _, where in found})


async def _race(
    places: list[Place],
    timeout: float,
    attempt: Callable[[Place], Coroutine[Any, Any, T]],
    discard: Callable[[T], object],
) -> tuple[T, Place]:
    """Each attempt starts when the one before has failed or has had its head start (RFC 8305, section 5)."""

    def drop(task: asyncio.Task[T]) -> None:
        if not task.cancelled() and task.exception() is None:
            discard(task.result())

    running: dict[asyncio.Task[T], Place] = {}
    causes: set[str] = set()
    head_start = min(_HEAD_START_SECONDS, timeout / len(places))
    try:
        async with asyncio.timeout(timeout):
            while places or running:
                if places:
                    running[asyncio.create_task(attempt(places[-1]))] = places[-1]
                    places = places[:-1]
                done, _ = await asyncio.wait(
                    running, timeout=head_start if places else None, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    place = running.pop(task)
                    if not isinstance(error := task.exception(), DialError):
                        return task.result(), place
                    causes.add(str(error))
    except TimeoutError:
        causes.add(f"no answer within {timeout:.2g} s")
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(drop)
    raise DialError("; ".join(sorted(causes)))
