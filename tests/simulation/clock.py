"""An event loop whose clock jumps to the next timer.

It has only what tasks, futures and timeouts need. asyncio's own loop spent more on its handles and its
selector than the proxy did on its calls.
"""

import asyncio
import itertools
from functools import partial
from heapq import heappop, heappush

# Time passes on every turn, as it does on a real clock. With a clock that stands still between timers, code
# that wakes a rounding error early and sleeps again for the rest would spin for ever.
_TURN_SECONDS = 1e-6


class _Handle(list):
    """[when, order, callback, arguments, process]: a list is built and compared without any Python code."""

    __slots__ = ()

    def cancel(self):
        self[2] = self[3] = None


class Process:
    """Whose code a callback or a task is. So is what it schedules, unless `context` names another."""

    def __init__(self):
        self.backlog = None
        """While it is paused, the callbacks that have come due."""


class VirtualLoop(asyncio.AbstractEventLoop):
    """Callbacks run in asyncio's order, but all in one `contextvars` context."""

    def __init__(self, on_error):
        self.now = 1000.0
        self.outside = self.process = Process()
        """Everything but the proxies, and the process that is running now."""
        self._on_error = on_error
        self._ready, self._timers = [], []
        self._order = itertools.count()
        # Each future costs a call of both, so neither is Python code. `bool()` is False.
        self.create_future, self.get_debug = partial(asyncio.Future, loop=self), bool

    def run_until_complete(self, coroutine):
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(coroutine)
            self._turn_until(task.done)
            return task.result()
        finally:
            asyncio._set_running_loop(None)

    def _turn_until(self, done):
        timers = self._timers
        while not done():
            ready, self._ready = self._ready, []
            if not ready:
                while timers and timers[0][2] is None:
                    heappop(timers)
                if not timers:
                    raise RuntimeError("deadlock: every task waits, and no timer is set")
                if timers[0][0] > self.now:
                    self.now = timers[0][0]
            now = self.now = self.now + _TURN_SECONDS
            while timers and timers[0][0] <= now:
                ready.append(heappop(timers))
            for handle in ready:
                _, _, callback, arguments, process = handle
                if process.backlog is not None:
                    process.backlog.append(handle)
                elif callback is not None:
                    self.process = process
                    try:
                        callback(*arguments)
                    except Exception as error:
                        self._on_error("a callback failed", error)

    def time(self):
        return self.now

    def pause(self, process):
        process.backlog = []

    def resume(self, process):
        self._ready += process.backlog
        process.backlog = None

    def run_in(self, process, function, *arguments):
        """At once, unless that process is paused."""
        if process.backlog is not None:
            process.backlog.append(_Handle((0, 0, function, arguments, process)))
            return
        caller, self.process = self.process, process
        try:
            function(*arguments)
        finally:
            self.process = caller

    def call_soon(self, callback, *arguments, context=None):
        handle = _Handle((0, 0, callback, arguments, context if type(context) is Process else self.process))
        self._ready.append(handle)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        handle = _Handle((self.now + delay, next(self._order), callback, arguments, context or self.process))
        heappush(self._timers, handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        handle = _Handle((when, next(self._order), callback, arguments, context or self.process))
        heappush(self._timers, handle)
        return handle

    def create_task(self, coroutine, *, context=None, **options):
        # A task hands its context to `call_soon` for each of its steps.
        return asyncio.Task(coroutine, loop=self, context=self.process, **options)

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def call_exception_handler(self, context):
        self._on_error(context["message"], context.get("exception"))
