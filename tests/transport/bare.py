"""Both ends of the native transport with no socket, loop or clock: bytes go in, and `events` come out."""

from collections import deque

from etcd_retry_proxy._core import account
from etcd_retry_proxy._transport.native import heads, limits
from etcd_retry_proxy._transport.native.calls import MemberCall, MemberConnection
from etcd_retry_proxy._transport.native.frames import END_STREAM
from etcd_retry_proxy._transport.native.served import ClientConnection, Server

ECHO, HOLD, STREAM = "/test.Unary/Echo", "/test.Unary/Hold", "/test.Stream/Open"
MAX_REQUEST_BYTES = 1 << 20


def tallies():
    """All that the process counts across connections."""
    growth = limits.stream_growth, limits.reply_growth
    return [tally.bytes for tally in (account.arrivals, account.replies, *growth, MemberCall.unsent)]


class Party:
    """A sink or a handler. `flow` is its side of the call, and `heard` all that it was told."""

    flow = None

    def __init__(self, events, number, *, takes_parts=False):
        self._events, self.number, self.takes_parts = events, number, takes_parts
        self.heard = []
        self.ended = False

    def note(self, *event, ends=False):
        assert not self.ended, f"{event[0]} came after the end"
        self.ended = ends
        self.heard.append(event)
        self._events.append((self.number, *event))

    def on_message(self, message):
        assert isinstance(message, bytes)
        self.note("message", message)

    def on_half_close(self):
        self.note("half-close")

    def on_writable(self):
        assert not self.ended

    def on_cancel(self):
        self.note("cancel", ends=True)

    def on_end(self, failure):
        self.note("end", failure, ends=True)

    def on_reply(self, reply):
        self.note("reply", reply, ends=True)

    def on_failure(self, failure):
        self.note("end", failure, ends=True)

    def on_long_reply(self, size, start, rest):
        if not self.takes_parts:
            return None
        self.note("long", size)
        self.on_message(start)
        return self


class _Timer:
    def __init__(self, at, callback):
        self.at, self.callback = at, callback

    def cancel(self):
        self.callback = lambda: None


class _End:
    """It is also the loop of its connection."""

    def __init__(self):
        self.events, self.parties = [], []
        self.now = 1.0
        self._due, self._output = deque([self._flush]), []
        self._timers = []
        self._tallies = tallies()

    def time(self):
        return self.now

    def call_soon(self, callback, *args):
        self._due.append(lambda: callback(*args))

    def call_later(self, delay, callback):
        self._timers.append(timer := _Timer(self.now + delay, callback))
        return timer

    def pass_time(self, seconds):
        self.now += seconds
        for timer in [timer for timer in self._timers if timer.at <= self.now]:
            self._timers.remove(timer)
            timer.callback()

    def call_exception_handler(self, context):
        raise context["exception"]

    def receive(self, data):
        self.connection.receive(data, self.now)

    def output(self):
        """Run all that is due, and return what was sent since the last time."""
        while self._due:
            self._due.popleft()()
        output, self._output = b"".join(self._output), []
        return output

    def close(self):
        """Lose the connection, and check that nothing stays counted."""
        self.connection.lose("closed")
        for party in self.parties:
            party.flow.resume()
        self.output()
        assert not self.connection.streams
        assert tallies() == self._tallies

    def _wake(self):
        self._due.append(self._flush)

    def _flush(self):
        self._output.append(self.connection.take_output())


class ServerEnd(_End):
    """It echoes `ECHO`, and leaves every other call to the test."""

    def __init__(self):
        super().__init__()
        self.server = Server(self, self, MAX_REQUEST_BYTES)
        self.connection = ClientConnection(self.server, self._wake, trusted=True)

    def is_unary(self, path):
        return path.startswith("/test.Unary/")

    def call(self, path, caller, request, responder):
        party = self.stream(path, caller, responder)
        party.note("request", request)
        if path == ECHO:
            responder.reply(request)
        return party

    def stream(self, path, caller, client):
        party = Party(self.events, client.id)
        party.flow = client
        party.note("open", path, caller)
        self.parties.append(party)
        return party

    def close(self):
        super().close()
        assert self.server.open_streams == 0
        assert self.connection.unread_replies == 0


class ClientEnd(_End):
    """It is also the link of its calls."""

    def __init__(self):
        super().__init__()
        self.loop = self
        self.connection = MemberConnection(self, self._wake)

    def on_room(self):
        pass

    def on_call_ended(self, call):
        pass

    def on_going_away(self, connection, politely):
        pass

    def open(self, request=None, *, takes_parts=False):
        """A unary call or, with no request, a stream."""
        party = Party(self.events, self.connection.last_id + 2, takes_parts=takes_parts)
        party.flow = MemberCall(self, None, *((None, party) if request is None else (party, None)))
        self.connection.open(party.flow, heads.request_block(False, "etcd", STREAM, ()))
        if request is not None:
            party.flow.send_message(request, END_STREAM)
        self.parties.append(party)
        return party

    def close(self):
        super().close()
        assert all(party.ended for party in self.parties), "a call was left with no end"
