"""TLS files that are read again when they change, and used once they have proved good."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Sequence

from etcd_retry_proxy._core.records import CertificateLoaded, CertificateRejected, Emit, Problem
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport.pem_files import Material, PemFiles
from etcd_retry_proxy._waiting import wait_for_event

Trial = Callable[[Pem, Pem], Awaitable[str]]
"""Given what is in use and what would replace it, says why not to, or nothing."""


class _Role:
    def __init__(self, files: PemFiles) -> None:
        self.files = files
        # Parsing an RSA key takes tens of milliseconds, and the same content comes at every poll.
        self._parse = functools.lru_cache(maxsize=1)(self._parse_or_say_why)
        self.in_use = self.on_disk()
        self.rejected = ""

    def on_disk(self) -> Material:
        parsed = self._parse(*self.files.read())
        if isinstance(parsed, str):
            raise ValueError(parsed)
        return parsed

    def _parse_or_say_why(self, certificates: bytes, key: bytes | None) -> Material | str:
        try:
            return self.files.parse(certificates, key)
        except ValueError as error:
            return str(error)


class CertificateFiles:
    """Holds the last good CA bundle and the last good pair. Comparing content covers a swapped symlink too.

    Open connections keep the certificates that they began with; new ones use `pem`.
    """

    def __init__(self, files: Sequence[PemFiles], emit: Emit, poll_seconds: float) -> None:
        """Raises ValueError if a file is bad. One that is only out of date is used, for want of a better."""
        self.pem = Pem()
        self._emit, self._poll_seconds = emit, poll_seconds
        self._due = asyncio.Event()
        self._roles = [_Role(each) for each in files]
        for role in self._roles:
            self._use(role, role.in_use)
            if why := role.files.out_of_date(role.in_use, time.time()):
                emit(Problem("certificate is out of date", why))

    def read_now(self) -> None:
        self._due.set()

    async def watch(self, trial: Trial | None = None) -> None:
        """Files that were turned down are judged again at each poll: the clock or etcd may have changed."""
        while self._roles:
            await wait_for_event(self._due, self._poll_seconds)
            changes = {role: material for role in self._roles if (material := self._change_of(role))}
            # A new CA and a pair that it signed may only work together. Failing that, either may work alone.
            if len(changes) > 1 and not await self._take(changes, trial):
                continue
            for role, material in changes.items():
                if why := await self._take({role: material}, trial):
                    self._reject(role, f"{role.files.name}: {why}")

    def _change_of(self, role: _Role) -> Material | None:
        try:
            material = role.on_disk()
        except ValueError as error:
            self._reject(role, str(error))
            return None
        if material == role.in_use:
            if role.rejected:
                self._use(role, material)
        elif why := role.files.out_of_date(material, time.time()):
            self._reject(role, why)
        else:
            return material
        return None

    async def _take(self, changes: dict[_Role, Material], trial: Trial | None) -> str:
        """Use the changes, or say why not."""
        pem = self.pem
        for material in changes.values():
            pem = material.put_in(pem)
        if trial and (why := await trial(self.pem, pem)):
            return why
        for role, material in changes.items():
            self._use(role, material)
        return ""

    def _use(self, role: _Role, material: Material) -> None:
        role.in_use, role.rejected = material, ""
        self.pem = material.put_in(self.pem)
        self._emit(CertificateLoaded(role.files.role, material.expires_at))

    def _reject(self, role: _Role, why: str) -> None:
        if why != role.rejected:
            role.rejected = why
            self._emit(CertificateRejected(role.files.role, why))
