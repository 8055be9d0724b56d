"""Eight users of a kube-apiserver, who notice every error and every wrong answer."""

import asyncio
import itertools
import random
import secrets
import time
from collections import Counter

import aiohttp

from etcd_retry_proxy._lab.load import Users
from etcd_retry_proxy._lab.report import Request

# A pod template has a list to append to, and nothing acts on it.
_OBJECTS = "/api/v1/namespaces/default/podtemplates"
_APPEND = [{"op": "add", "path": "/template/spec/containers/0/args/-", "value": "patched"}]


class KubernetesLoad(Users):
    """Each user loops: create, a JSON patch that appends, get, delete. No request is ever repeated.

        async with KubernetesLoad(api) as load:
            ...  # Faults, with `await load.progress()` between them.
        assert not load.report.wrong_answers, load.report

    A write that a retry applied twice shows as a false 409 or 404, a doubled append, or a second object:
    every other create uses `generateName`. Leaving lets the users finish, so etcd must be healthy by then.
    `api` needs only `Apiserver.request`. `pause` is each user's mean rest between loops, in seconds.
    """

    def __init__(self, api, users=8, pause=0.05):
        super().__init__(users)
        self._api, self._pause = api, pause
        self._run = secrets.token_hex(4)
        self._loops = [0] * users
        self._may_remain = set()

    async def __aenter__(self):
        await super().__aenter__()
        try:
            await self.progress()
        except BaseException as failure:
            await super().__aexit__(type(failure))
            raise
        return self

    async def __aexit__(self, failure, *_):
        await super().__aexit__(failure)
        if not failure:
            await self._check_what_remains()

    async def progress(self, timeout=90):
        """Wait until each user has gone through a whole loop, begun after now, without an error."""
        goal = [loops + 2 for loops in self._loops]
        deadline = time.monotonic() + timeout
        while any(loops < wanted for loops, wanted in zip(self._loops, goal, strict=True)):
            assert time.monotonic() < deadline, f"the users make no progress: {self.report}"
            done, _ = await asyncio.wait(self._tasks, timeout=0.02)
            for task in done:
                task.result()

    async def _user(self, user):
        for turn in itertools.count():
            if self._stopping:
                return
            self._loops[user] += await self._loop(f"load-{self._run}-{user}-{turn}", generate_name=turn % 2)
            await asyncio.sleep(random.uniform(0, 2 * self._pause))

    async def _loop(self, tag, generate_name):
        naming = {"generateName": f"{tag}-"} if generate_name else {"name": tag}
        template = {
            "metadata": {**naming, "labels": {"run": self._run, "tag": tag}},
            "template": {"spec": {"containers": [{"name": "c", "image": "none", "args": ["created"]}]}},
        }
        self._may_remain.add(tag)
        if not (created := await self._send("create", tag, "POST", _OBJECTS, template)):
            return False
        path = f"{_OBJECTS}/{created['metadata']['name']}"

        patched = await self._send("patch", tag, "PATCH", path, _APPEND)
        if patched and _appends(patched) != 1:
            self.report.wrong_answers.append(f"{tag}: one patch appended {_appends(patched)} times")
        got = await self._send("get", tag, "GET", path)
        if got and patched and got != patched:
            self.report.wrong_answers.append(f"{tag}: the patch returned {patched}, but a get {got}")
        if got and not patched and _appends(got) > 1:
            self.report.wrong_answers.append(f"{tag}: one failed patch appended {_appends(got)} times")

        if deleted := await self._send("delete", tag, "DELETE", path):
            self._may_remain.remove(tag)
        return bool(patched and got and deleted)

    async def _send(self, operation, tag, method, path, body=None):
        """The reply's object, or None if there was an error or a wrong answer."""
        start = time.monotonic()
        try:
            status, reply = await self._api.request(method, path, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            status, reply = 0, repr(error)
        succeeded, error = status in (200, 201), None
        if not succeeded:
            text = f"{status} {reply.get('message') if isinstance(reply, dict) else reply}"
            # Nobody else touches this object, so it cannot be missing or in conflict.
            if status in (404, 409):
                self.report.wrong_answers.append(f"{tag}: {operation} got {text}")
            else:
                error = text
        self.report.requests.append(
            Request(operation, method != "GET", start, time.monotonic() - start, error)
        )
        return reply if succeeded else None

    async def _check_what_remains(self):
        status, listed = await self._api.request("GET", f"{_OBJECTS}?labelSelector=run={self._run}")
        assert status == 200, listed
        for tag, count in Counter(item["metadata"]["labels"]["tag"] for item in listed["items"]).items():
            if count > (tag in self._may_remain):
                self.report.wrong_answers.append(f"{tag}: a duplicate or deleted object exists")


def _appends(template):
    return template["template"]["spec"]["containers"][0]["args"].count("patched")
