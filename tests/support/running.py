"""Waiting for conditions and for commands, without blocking the event loop."""

import asyncio
import inspect
import os
import subprocess
import time


async def eventually(check, timeout=20.0, *, interval=0.05, ignoring=()):
    """Call `check` until it gives a true value, and return that. Fail with its last result after `timeout`.

    `check` may be async. A failed assertion, or an exception among `ignoring`, counts as "not yet":

        await eventually(lambda: proxy.metric("held_calls"))

        async def two_members_left():
            assert await proxy.metric("usable_members") == 2
            return True
        await eventually(two_members_left)
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            cause = AssertionError(f"the check gave {result!r}")
        except (AssertionError, *ignoring) as error:
            cause = error
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {cause}") from cause
        await asyncio.sleep(interval)


async def run(*command, check=True, timeout=120, env=None, **options):
    """Run a command to its end. Returns a `CompletedProcess` with text; with `check`, it must exit with 0.

    `env` adds to ours, from which `ETCD_*` is left out. `options`, such as `input`, go to `subprocess.run`.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
    done = await asyncio.to_thread(
        subprocess.run,
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=inherited | {name: str(value) for name, value in (env or {}).items()},
        **options,
    )
    assert not (check and done.returncode), f"{done.args} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done
