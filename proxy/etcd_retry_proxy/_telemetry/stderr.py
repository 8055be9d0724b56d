"""A standard error that never makes its writer wait.

A pipe fills when its reader stalls, as a container runtime does on a full disk. A write to it would then stop
the event loop, and SIGTERM with it. So only one thread, which nothing waits for, ever writes.
"""

import io
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final

_MAX_QUEUED_BYTES: Final = 1 << 20


class QueuedOutput(io.RawIOBase):
    """Each write is queued whole for `descriptor`, or dropped whole and counted."""

    def __init__(self, descriptor: int, on_caught_up: Callable[[int], None]) -> None:
        """`on_caught_up` hears how many lines were dropped, once there is room to say so."""
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._on_caught_up = on_caught_up
        self._queue: deque[bytes] = deque()
        """Its first entry stays there while it is being written."""
        self._queued_bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        text = bytes(data)
        with self._changed:
            if self._queued_bytes + len(text) > _MAX_QUEUED_BYTES:
                self.dropped_lines += text.count(b"\n")
            elif text:
                self._queue.append(text)
                self._queued_bytes += len(text)
                self._changed.notify_all()
        return len(text)

    def drain(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, timeout)

    def _run(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                # All at once: a busy event loop lets this thread run only now and then.
                count, text = len(self._queue), b"".join(self._queue)
            written = self._write_out(text)
            with self._changed:
                for _ in range(count):
                    self._queue.popleft()
                self._queued_bytes -= len(text)
                self.dropped_lines += text.count(b"\n", written)
                dropped = self.dropped_lines
                self._changed.notify_all()
            if dropped > reported and written == len(text):
                self._on_caught_up(dropped - reported)
                reported = dropped

    def _write_out(self, text: bytes) -> int:
        """How much of it was written before an error, such as a closed pipe or a full disk."""
        written = 0
        while written < len(text):
            try:
                written += os.write(self._descriptor, memoryview(text)[written:])
            except BlockingIOError:
                select.select((), (self._descriptor,), ())
            except OSError:
                break
        return written
