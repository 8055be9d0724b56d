"""Passes what one member sends on to one client, at the client's pace. There is no retry any more."""

import asyncio
from collections.abc import Callable

from etcd_retry_proxy._calls.context import Context
from etcd_retry_proxy._calls.open_calls import Waits
from etcd_retry_proxy._core.cluster.view import Route
from etcd_retry_proxy._core.retry.outcomes import REOPEN
from etcd_retry_proxy._core.rpc import Failure
from etcd_retry_proxy._members.links import MemberLinks
from etcd_retry_proxy._ports import ClientStream, UpstreamStream


class Relay:
    """A member that was left may send nothing for `Timing.transfer`, unless the relay `waits_for_ever`.

    If the client `asks_again` by itself, it is not kept waiting that long while another member serves.
    A client's own keepalive would find such a member, but it is the proxy that answers its pings.
    """

    def __init__(
        self,
        context: Context,
        links: MemberLinks,
        upstream: UpstreamStream,
        client: ClientStream,
        reword: Callable[[Failure], Failure],
        on_end: Callable[[Failure | None], None],
        *,
        waits_for_ever: bool = False,
        asks_again: bool = False,
    ) -> None:
        self._context = context
        self._member = links.member
        self._upstream = upstream
        self._client = client
        self._reword = reword
        self._on_end: Callable[[Failure | None], None] | None = on_end
        self._waits_for_ever = waits_for_ever
        self._asks_again = asks_again
        self._timer: asyncio.TimerHandle | None = None
        self.started_at = self._heard_at = context.now()
        context.calls.add(self)
        if not client.writable:
            upstream.pause()
        if self._member.ejected:
            self._timer = context.loop.call_later(0, self.wake)

    def on_message(self, message: bytes) -> None:
        self._heard_at = self._context.now()
        self._client.send(message)
        if not self._client.writable:
            self._upstream.pause()

    def on_writable(self) -> None:
        self._client.resume()

    def on_end(self, failure: Failure | None) -> None:
        if (on_end := self._on_end) is not None:
            self.cancel()
            failure = failure and self._reword(failure)
            self._client.end(failure)
            on_end(failure)

    def client_writable(self) -> None:
        self._heard_at = self._context.now()
        self._upstream.resume()

    def cancel(self) -> None:
        if self._on_end is not None:
            self._on_end = None
            self._context.calls.remove(self)
            self._upstream.cancel()
            self._stop_timer()

    def wake(self) -> None:
        self._stop_timer()
        if self._on_end is None or self._waits_for_ever or not self._member.ejected:
            return
        now, timing = self._context.now(), self._context.settings.timing
        if not self._client.writable:
            self._heard_at = now  # The silence is of the client's making.
        replaceable = self._asks_again and self._context.members.route(Route.FIRST) is not None
        patience = timing.replaceable_transfer if replaceable else timing.transfer
        if now >= (limit := self._heard_at + patience):
            self.on_end(REOPEN)
        else:
            self._timer = self._context.loop.call_at(limit, self.wake)

    def sweep(self, sent_before: float, waits: Waits) -> bool:
        return False  # A transfer may take as long as it likes.

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
