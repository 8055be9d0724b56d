"""An HTTP/2 connection (RFC 9113) at either end: framing, stream states and flow control.

It has no socket and no clock. Bytes go into `receive`, events come out as calls of each stream's `on_`
methods, and `take_output` gives the bytes to send. Events come only from `receive`, `take_output` and `lose`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Final, Generic, TypeVar

from etcd_retry_proxy._core.account import Tally
from etcd_retry_proxy._transport.native import frames, hpack, limits
from etcd_retry_proxy._transport.native.frames import (
    ACK,
    CONTINUATION,
    DATA,
    DEFAULT_FRAME_BYTES,
    END_HEADERS,
    END_STREAM,
    HAS_PRIORITY,
    HEADER_BYTES,
    HEADERS,
    LARGEST,
    PADDED,
    Error,
    ProtocolError,
    Setting,
)
from etcd_retry_proxy._transport.native.limits import FRAME_BYTES

_pack: Final = frames.HEADER.pack

# The streams' windows bound what arrives. A narrow one for the connection would let one stream stall others.
_CONNECTION_WINDOW_BYTES: Final = 1 << 30
_REMEMBERED_RESETS: Final = 256
# gRPC clients change all their windows again and again as they measure a connection, so that must be cheap.
_WINDOWS_PER_IDLE_FRAME: Final = 128
# grpc-go follows any data with this ping, one at a time, to size its windows. Answered at once, it doubles
# the reads and writes of a small call.
_MEASURING_PING: Final = bytes([2, 4, 16, 16, 9, 14, 7, 7])
# It widens them when some tens of KB arrive before the answer, so the answer waits behind a trickle only.
_UNMEASURED_BYTES: Final = 16 << 10

C = TypeVar("C", bound="Connection")


class Stream(Generic[C]):
    """It is in its connection's `streams` from its first headers until both sides have ended, or a reset."""

    __slots__ = (
        *("_last_words", "_queue", "_sent_of_first"),
        *("connection", "got_end", "id", "queued_bytes", "receive_window", "send_window", "sent_end"),
    )

    unsent: ClassVar[Tally]
    """Counts what the streams of this class have queued."""
    connection: C

    def __init__(self) -> None:
        self.id = 0
        """0 until the stream is opened. Data that is sent before then waits."""
        self.send_window = self.receive_window = self.queued_bytes = self._sent_of_first = 0
        self.sent_end = self.got_end = False
        self._queue: deque[bytes] | None = None
        self._last_words: bytes | None = None
        """What ends the stream once the queue is empty: trailers, or no bytes for a bare END_STREAM."""

    def on_headers(self, fields: list[hpack.Field]) -> None:
        """`got_end` says whether they are the peer's last words."""
        raise NotImplementedError

    def on_data(self, data: bytes, start: int, stop: int) -> None:
        """`data[start:stop]` is one frame's payload, and `got_end` says whether it is the last."""
        raise NotImplementedError

    def on_reset(self, error: Error) -> None:
        """The peer has reset the stream."""
        raise NotImplementedError

    def on_broken(self, cause: str) -> None:
        """The connection is lost, or the peer has broken a rule on this stream."""
        raise NotImplementedError

    def on_drained(self) -> None:
        """The queue has become empty."""

    def on_closed(self) -> None:
        """The stream has left its connection. Unlike the other events, this may come from any method."""

    def send_headers(self, block: bytes, flags: int = 0) -> None:
        connection = self.connection
        if connection.owes_table_size:
            connection.owes_table_size = False
            block = hpack.EMPTY_TABLE + block
        kind = HEADERS
        while len(block) > DEFAULT_FRAME_BYTES:
            connection.write(frames.frame(kind, flags, self.id, block[:DEFAULT_FRAME_BYTES]))
            block, kind, flags = block[DEFAULT_FRAME_BYTES:], CONTINUATION, 0
        connection.write(_pack(len(block) << 8 | kind, flags | END_HEADERS, self.id) + block)

    def send_data(self, data: bytes, flags: int = 0) -> None:
        """`data` is not empty. What cannot go at once is queued, without a copy."""
        size = len(data)
        if size <= self.send_window and self._queue is None and size <= DEFAULT_FRAME_BYTES:
            connection = self.connection
            if size <= connection.send_window and connection.room > 0:
                self.send_window -= size
                connection.send_window -= size
                connection.write(_pack(size << 8, flags, self.id) + data)
                if flags:
                    self._sent_end()
                return
        if self._queue is None:
            self._queue = deque()
        self._queue.append(data)
        self.queued_bytes += size
        self.unsent.bytes += size
        if flags:
            self._last_words = b""
        self.offer_queue()

    def send_end(self, trailers: bytes = b"") -> None:
        """End our side, after all that is queued."""
        if self._queue is not None or not self.id:
            self._last_words = trailers
            return
        if trailers:
            self.send_headers(trailers, END_STREAM)
        else:
            self.connection.write(_pack(DATA, END_STREAM, self.id))
        self._sent_end()

    def widen(self, window: int) -> None:
        """Let the peer send this much from now on, if it may not already."""
        if window > self.receive_window and not self.got_end:
            self.connection.write(frames.window_update(self.id, window - self.receive_window))
            self.receive_window = window

    def reset(self, error: Error) -> None:
        if self.id and self.id in self.connection.streams:
            self.connection.reset(self.id, error)
        self.close()

    def close(self) -> None:
        """Forget the stream, with no word to the peer."""
        self.sent_end = self.got_end = True
        if self._queue is not None:
            self.unsent.bytes -= self.queued_bytes
            self._queue, self.queued_bytes = None, 0
            if self.id:
                self.connection.ready.pop(self.id, None)
        if self.id and self.connection.streams.pop(self.id, None) is not None:
            self.on_closed()

    def offer_queue(self) -> None:
        """Get in line for the connection, if there is something to send and the peer will take it."""
        if self._queue is not None:
            if self.send_window > 0:
                self.connection.ready[self.id] = self
                self.connection.wake()
        elif self._last_words is not None:
            self._say_last_words()

    def send_queued(self, allowed: int) -> int:
        """Frame up to `allowed` bytes of the queue, and return how many that was."""
        connection, queue = self.connection, self._queue
        assert queue is not None
        append, step = connection.output.append, connection.frame_bytes
        left = allowed = max(0, min(allowed, self.send_window))
        while queue and left:
            first = memoryview(queue[0])
            start = self._sent_of_first
            stop = min(len(first), start + left)
            for at in range(start, stop, step):
                size = step if at + step <= stop else stop - at
                append(_pack(size << 8, 0, self.id))
                append(first[at : at + size])
            left -= stop - start
            self._sent_of_first = stop
            if stop == len(first):
                queue.popleft()
                self._sent_of_first = 0
                self.queued_bytes -= stop
                self.unsent.bytes -= stop
        self.send_window -= allowed - left
        connection.send_window -= allowed - left
        if queue:
            self.offer_queue()
        else:
            self._queue = None
            if self._last_words is None:
                self.on_drained()
            else:
                self._say_last_words()
        return allowed - left

    def _say_last_words(self) -> None:
        trailers, self._last_words = self._last_words, None
        if not self.sent_end:
            self.send_end(trailers or b"")

    def _sent_end(self) -> None:
        self.sent_end = True
        if self.got_end:
            self.close()
        elif self.connection.is_server:
            self.reset(Error.NO_ERROR)  # The answer is whole, and the rest of the request is of no use.


class Connection:
    is_server: ClassVar[bool]
    first_window: ClassVar[int]
    """What the peer may send on a new stream."""

    def __init__(self, on_output: Callable[[], None], settings: dict[Setting, int]) -> None:
        """`on_output` asks for one later call of `take_output`."""
        self.streams: dict[int, Stream[Any]] = {}
        self.last_id = 0
        """The highest stream that the client has opened."""
        self.now = 0.0
        """When bytes last arrived."""
        self.greeted = False
        """Whether the peer's first SETTINGS has come."""
        self.closed_because: str | None = None

        self.output: list[bytes | memoryview] = []
        self.room = limits.WRITE_BYTES
        """Data joins the output at once only while this is positive."""
        self.blocked = False
        """Set by the owner while the socket takes no more."""
        self.ready: dict[int, Stream[Any]] = {}
        """The streams that have queued data and a window for it, in the order of their turns."""
        self.send_window = frames.DEFAULT_WINDOW_BYTES
        self.frame_bytes = DEFAULT_FRAME_BYTES
        self.max_streams = self.max_head_bytes = LARGEST
        self.owes_table_size = False
        self._first_send_window = frames.DEFAULT_WINDOW_BYTES
        self._on_output = on_output
        self._awake = True

        self._preface = frames.PREFACE if self.is_server else b""
        self._unfinished_frame = bytearray()
        self._unfinished_block: tuple[int, int, bytearray] | None = None
        self._decode = hpack.Decoder().decode
        self._received_bytes = 0
        # Until the peer has read our settings, it takes a stream's window to be the default one.
        self._window_slack = max(0, frames.DEFAULT_WINDOW_BYTES - self.first_window)
        self._recent_resets: deque[int] = deque(maxlen=_REMEMBERED_RESETS)
        self._credited_bytes = frames.DEFAULT_WINDOW_BYTES
        self._sent_bytes_at_ping = 0
        self.holds_ping = False
        """While this is true, the owner must call `answer_held_ping` within moments."""

        common = {
            Setting.INITIAL_WINDOW_SIZE: self.first_window,
            Setting.MAX_HEADER_LIST_SIZE: limits.HEADER_LIST_BYTES,
        }
        self.write((b"" if self.is_server else frames.PREFACE) + frames.settings(settings | common))
        self.write(frames.window_update(0, _CONNECTION_WINDOW_BYTES - frames.DEFAULT_WINDOW_BYTES))

    # What the two ends do differently

    def on_request(self, stream_id: int, fields: list[hpack.Field], got_end: bool) -> None:
        """The client has opened a stream."""
        raise NotImplementedError

    def on_settings(self) -> None:
        pass

    def on_goaway(self, last_id: int, error: Error, cause: bytes) -> None:
        pass

    def on_ping_answered(self, payload: bytes) -> None:
        pass

    def count_idle_frame(self) -> None:
        """The peer has sent a frame that gave us work and no call. This may raise ProtocolError.

        A member is never charged: its late answers to cancelled calls are such frames, and of our own making.
        """

    # Sending

    def write(self, frame: bytes) -> None:
        self.output.append(frame)
        self.room -= len(frame)
        if not self._awake:
            self.wake()

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._on_output()

    def take_output(self) -> bytes:
        """The owner calls this once after creating the connection, and then once for each `on_output`."""
        ready, allowed = self.ready, limits.WRITE_BYTES
        while ready and allowed > 0 and self.send_window > 0:
            stream = ready.pop(next(iter(ready)))
            allowed -= stream.send_queued(min(allowed, self.send_window))
        if self.holds_ping and self._sent_bytes() - self._sent_bytes_at_ping > _UNMEASURED_BYTES:
            self.answer_held_ping()
        output = b"".join(self.output)
        self.output.clear()
        self.room = limits.WRITE_BYTES
        self._awake = False
        if ready and self.send_window > 0:
            self.wake()
        return output

    def answer_held_ping(self) -> None:
        if self.holds_ping and self.closed_because is None:
            self.output.insert(0, frames.frame(frames.PING, ACK, 0, _MEASURING_PING))
            self.room -= HEADER_BYTES + len(_MEASURING_PING)
            self.wake()
        self.holds_ping = False

    def _sent_bytes(self) -> int:
        return self._credited_bytes - self.send_window

    def attach(self, stream: Stream[Any], stream_id: int) -> None:
        stream.connection = self
        stream.id = stream_id
        stream.send_window = self._first_send_window
        stream.receive_window = self.first_window
        self.streams[stream_id] = stream

    def reset(self, stream_id: int, error: Error) -> None:
        self._recent_resets.append(stream_id)
        self.write(frames.rst_stream(stream_id, error))

    # Ending

    def fail(self, error: Error, cause: str) -> None:
        """Tell the peer why the connection ends. The owner closes the socket after the next output."""
        if self.closed_because is None:
            self.write(self.goaway(error, cause))
            self.lose(cause)

    def goaway(self, error: Error, cause: str) -> bytes:
        return frames.goaway(0, error, cause)

    def lose(self, cause: str) -> None:
        if self.closed_because is None:
            self.closed_because = cause
            self._unfinished_block = None
            for stream in list(self.streams.values()):
                stream.close()
                stream.on_broken(cause)

    # Receiving

    def receive(self, data: bytes, now: float) -> int:
        """Returns the number of frames, which is a measure of the work done."""
        if self.closed_because is not None:
            return 0
        self.now = now
        try:
            at = self._read_preface(data) if self._preface else 0
            if self._unfinished_frame:
                at = self._finish_frame(data)
            count = self._read_frames(data, at)
            if self.blocked and self.room < -limits.OWED_BYTES:
                raise ProtocolError("the peer sends but does not read", Error.ENHANCE_YOUR_CALM)
        except ProtocolError as error:
            self.fail(error.error, str(error))
            return 0
        return count

    def _read_preface(self, data: bytes) -> int:
        start = data[: len(self._preface)]
        if not self._preface.startswith(start):
            raise ProtocolError("this is not HTTP/2")
        self._preface = self._preface[len(start) :]
        return len(start)

    def _finish_frame(self, data: bytes) -> int:
        """Complete the frame that the last bytes began, and return where in `data` the next one starts."""
        frame = self._unfinished_frame
        at = max(0, HEADER_BYTES - len(frame))
        frame += data[:at]
        if len(frame) < HEADER_BYTES:
            return len(data)
        size = int.from_bytes(frame[:3])
        stop = at if size > FRAME_BYTES else at + HEADER_BYTES + size - len(frame)
        frame += data[at:stop]
        if stop > len(data):
            return len(data)
        self._unfinished_frame = bytearray()
        self._read_frames(bytes(frame), 0)
        return stop

    def _read_frames(self, data: bytes, at: int) -> int:
        end, largest = len(data), FRAME_BYTES
        count = 0
        while end - at >= HEADER_BYTES:
            # Compiled, this is several times quicker than `struct`.
            size, kind, flags = data[at] << 16 | data[at + 1] << 8 | data[at + 2], data[at + 3], data[at + 4]
            stream_id = (data[at + 5] & 0x7F) << 24 | data[at + 6] << 16 | data[at + 7] << 8 | data[at + 8]
            if not self.greeted and (kind != frames.SETTINGS or flags & ACK):
                raise ProtocolError("the first frame is not SETTINGS")
            if size > largest:
                raise ProtocolError(f"a frame is larger than {FRAME_BYTES} bytes", Error.FRAME_SIZE_ERROR)
            start = at + HEADER_BYTES
            if start + size > end:
                break
            if self.closed_because is not None:
                return count
            at = start + size
            count += 1
            if self._unfinished_block is not None:
                self._read_continuation(kind, flags, stream_id, data[start:at])
            elif kind == DATA:
                self._read_data(flags, stream_id, data, start, at)
            elif kind == HEADERS:
                self._read_headers(flags, stream_id, data[start:at])
            elif kind in _CONTROL_FRAMES:
                read, payload_bytes = _CONTROL_FRAMES[kind]
                if payload_bytes is not None and size != payload_bytes:
                    raise ProtocolError(f"a frame of type {kind} has {size} bytes", Error.FRAME_SIZE_ERROR)
                read(self, flags, stream_id, data[start:at])
            else:
                self.count_idle_frame()
        if at < end:
            self._unfinished_frame += memoryview(data)[at:]
        return count

    def _read_data(self, flags: int, stream_id: int, data: bytes, start: int, stop: int) -> None:
        size = stop - start
        self._received_bytes += size
        if self._received_bytes > _CONNECTION_WINDOW_BYTES // 2:
            self.write(frames.window_update(0, self._received_bytes))
            self._received_bytes = 0
        if flags & PADDED:
            if not size or data[start] >= size:
                raise ProtocolError("a frame has more padding than payload")
            start, stop = start + 1, stop - data[start]
        stream = self.streams.get(stream_id)
        if stream is None:
            self._check_was_opened(stream_id)
            if self.is_server and stream_id not in self._recent_resets:
                self.reset(stream_id, Error.STREAM_CLOSED)
            if size < FRAME_BYTES // 2:  # The rest of a large message is no fault of its sender's.
                self.count_idle_frame()
            return
        stream.receive_window -= size
        if stream.got_end:
            self.break_stream(stream, Error.STREAM_CLOSED, "data came after the end of the stream")
        elif stream.receive_window < -self._window_slack and size:
            self.break_stream(stream, Error.FLOW_CONTROL_ERROR, "more data came than the window allows")
        elif flags & END_STREAM:
            stream.got_end = True
            if stream.sent_end:
                stream.close()
            stream.on_data(data, start, stop)
        else:
            if start == stop:
                self.count_idle_frame()
            stream.on_data(data, start, stop)

    def _read_headers(self, flags: int, stream_id: int, block: bytes) -> None:
        if flags & (PADDED | HAS_PRIORITY):
            block = _bare_block(flags, stream_id, block)
        if not flags & END_HEADERS:
            self._unfinished_block = flags, stream_id, bytearray(block)
            return
        # Even a block that nobody wants can change the decoder's table.
        fields = self._decode(block)
        got_end = flags & END_STREAM != 0
        if (stream := self.streams.get(stream_id)) is not None:
            if stream.got_end:
                self.break_stream(stream, Error.STREAM_CLOSED, "headers came after the end of the stream")
                return
            stream.got_end = got_end
            if got_end and stream.sent_end:
                stream.close()
            stream.on_headers(fields)
        elif self.is_server and stream_id > self.last_id and stream_id & 1:
            self.last_id = stream_id
            self.on_request(stream_id, fields, got_end)
        else:
            self._check_was_opened(stream_id)
            if self.is_server and stream_id not in self._recent_resets:
                raise ProtocolError("a stream's ID was used again or out of order")
            self.count_idle_frame()

    def _read_continuation(self, kind: int, flags: int, stream_id: int, fragment: bytes) -> None:
        assert self._unfinished_block is not None
        first_flags, first_id, block = self._unfinished_block
        if kind != CONTINUATION or stream_id != first_id:
            raise ProtocolError("another frame came in the middle of the headers")
        block += fragment
        if len(block) > limits.HEADER_LIST_BYTES:
            cause = f"the headers are larger than {limits.HEADER_LIST_BYTES} bytes"
            raise ProtocolError(cause, Error.ENHANCE_YOUR_CALM)
        if flags & END_HEADERS:
            self._unfinished_block = None
            self._read_headers(first_flags & END_STREAM | END_HEADERS, stream_id, bytes(block))
        else:
            self.count_idle_frame()

    def _read_priority(self, flags: int, stream_id: int, payload: bytes) -> None:
        _check_priority(stream_id, payload)
        self.count_idle_frame()

    def _read_rst_stream(self, flags: int, stream_id: int, payload: bytes) -> None:
        if (stream := self.streams.get(stream_id)) is None:
            self._check_was_opened(stream_id)
        else:
            stream.close()
            stream.on_reset(Error(int.from_bytes(payload)))

    def _read_settings(self, flags: int, stream_id: int, payload: bytes) -> None:
        if stream_id:
            raise ProtocolError("SETTINGS names a stream")
        if len(payload) % frames.SETTING.size or (flags & ACK and payload):
            raise ProtocolError("SETTINGS has the wrong size", Error.FRAME_SIZE_ERROR)
        self.count_idle_frame()
        if flags & ACK:
            self._window_slack = 0
            return
        first_window = self._first_send_window
        for setting, value in frames.SETTING.iter_unpack(payload):
            self.count_idle_frame()
            self._apply(setting, value)
        if change := self._first_send_window - first_window:
            for _ in range(len(self.streams) // _WINDOWS_PER_IDLE_FRAME):
                self.count_idle_frame()
            for stream in list(self.streams.values()):
                stream.send_window += change
                if stream.send_window > LARGEST:
                    raise ProtocolError("a window has grown too large", Error.FLOW_CONTROL_ERROR)
                stream.offer_queue()
        self.write(frames.frame(frames.SETTINGS, ACK, 0))
        self.greeted = True
        self.on_settings()

    def _apply(self, setting: int, value: int) -> None:
        match setting:
            case Setting.HEADER_TABLE_SIZE:
                # We use no table, but a peer that shrinks it waits to hear that we know.
                self.owes_table_size |= value < frames.DEFAULT_TABLE_BYTES
            case Setting.ENABLE_PUSH if value > self.is_server:
                raise ProtocolError(f"ENABLE_PUSH cannot be {value}")
            case Setting.MAX_CONCURRENT_STREAMS:
                self.max_streams = value
            case Setting.MAX_HEADER_LIST_SIZE:
                self.max_head_bytes = value
            case Setting.INITIAL_WINDOW_SIZE:
                if value > LARGEST:
                    raise ProtocolError(f"INITIAL_WINDOW_SIZE cannot be {value}", Error.FLOW_CONTROL_ERROR)
                self._first_send_window = value
            case Setting.MAX_FRAME_SIZE:
                if not DEFAULT_FRAME_BYTES <= value <= frames.LARGEST_FRAME_BYTES:
                    raise ProtocolError(f"MAX_FRAME_SIZE cannot be {value}")
                self.frame_bytes = value

    def _read_ping(self, flags: int, stream_id: int, payload: bytes) -> None:
        if stream_id:
            raise ProtocolError("PING names a stream")
        # gRPC follows any data of ours with a ping, to measure the connection.
        new_bytes = self._sent_bytes() - self._sent_bytes_at_ping
        self._sent_bytes_at_ping += new_bytes
        if not new_bytes:
            self.count_idle_frame()
        if flags & ACK:
            self.on_ping_answered(payload)
            return
        if payload == _MEASURING_PING and 0 < new_bytes <= 2 * _UNMEASURED_BYTES and not self.holds_ping:
            self.holds_ping = True
        else:
            self.write(frames.frame(frames.PING, ACK, 0, payload))

    def _read_goaway(self, flags: int, stream_id: int, payload: bytes) -> None:
        if stream_id:
            raise ProtocolError("GOAWAY names a stream")
        if len(payload) < 8:
            raise ProtocolError("GOAWAY is too short", Error.FRAME_SIZE_ERROR)
        self.count_idle_frame()
        last_id, error = int.from_bytes(payload[:4]) & LARGEST, Error(int.from_bytes(payload[4:8]))
        self.on_goaway(last_id, error, payload[8:])

    def _read_window_update(self, flags: int, stream_id: int, payload: bytes) -> None:
        increment = int.from_bytes(payload) & LARGEST
        if not stream_id:
            if not increment:
                raise ProtocolError("a window has grown by nothing")
            self.send_window += increment
            self._credited_bytes += increment
            if self.send_window > LARGEST:
                raise ProtocolError("a window has grown too large", Error.FLOW_CONTROL_ERROR)
            if self.ready:
                self.wake()
        elif (stream := self.streams.get(stream_id)) is None:
            self._check_was_opened(stream_id)
        elif not increment:
            self.break_stream(stream, Error.PROTOCOL_ERROR, "a window has grown by nothing")
        elif stream.send_window + increment > LARGEST:
            self.break_stream(stream, Error.FLOW_CONTROL_ERROR, "a window has grown too large")
        else:
            stream.send_window += increment
            stream.offer_queue()

    def _read_misplaced(self, flags: int, stream_id: int, payload: bytes) -> None:
        raise ProtocolError("a PUSH_PROMISE came, or a CONTINUATION that continues nothing")

    def _check_was_opened(self, stream_id: int) -> None:
        if stream_id > self.last_id or not stream_id & 1:
            raise ProtocolError("a frame names a stream that was never opened")

    def break_stream(self, stream: Stream[Any], error: Error, cause: str) -> None:
        """The peer has broken a rule that concerns one stream only."""
        stream.reset(error)
        stream.on_broken(cause)
        self.count_idle_frame()


_CONTROL_FRAMES: Final[dict[int, tuple[Callable[[Connection, int, int, bytes], None], int | None]]] = {
    # The reader of each type, and the size that its payload must have.
    frames.PRIORITY: (Connection._read_priority, 5),
    frames.RST_STREAM: (Connection._read_rst_stream, 4),
    frames.SETTINGS: (Connection._read_settings, None),
    frames.PUSH_PROMISE: (Connection._read_misplaced, None),
    frames.PING: (Connection._read_ping, 8),
    frames.GOAWAY: (Connection._read_goaway, None),
    frames.WINDOW_UPDATE: (Connection._read_window_update, 4),
    frames.CONTINUATION: (Connection._read_misplaced, None),
}


def _bare_block(flags: int, stream_id: int, payload: bytes) -> bytes:
    """The payload of a HEADERS frame, less its padding and its priority."""
    padded = 1 if flags & PADDED else 0
    start = padded + (5 if flags & HAS_PRIORITY else 0)
    if start > len(payload):
        raise ProtocolError("HEADERS is too short", Error.FRAME_SIZE_ERROR)
    stop = len(payload) - (payload[0] if padded else 0)
    if stop < start:
        raise ProtocolError("a frame has more padding than payload")
    if flags & HAS_PRIORITY:
        _check_priority(stream_id, payload[padded:start])
    return payload[start:stop]


def _check_priority(stream_id: int, priority: bytes) -> None:
    if stream_id in (0, int.from_bytes(priority[:4]) & LARGEST):
        raise ProtocolError("a priority names no stream, or makes one depend on itself")
