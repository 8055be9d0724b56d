"""The files and folders that the settings name."""

import asyncio
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from etcd_retry_proxy._check.findings import Finding, ok, problem, warning
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import transport_of
from etcd_retry_proxy._transport.pem_files import TOWARD_CLIENTS, TOWARD_ETCD, Material, PemFiles

_RENEW_DAYS: Final = 21


def check_certificates(settings: Settings) -> tuple[list[Finding], Pem | None]:
    """Also returns what to show etcd, unless a file of that is unusable."""
    findings = []
    pem: Pem | None = Pem()
    served = Pem()
    for files in PemFiles.of(settings, *TOWARD_ETCD, *TOWARD_CLIENTS):
        toward_etcd = files.role in TOWARD_ETCD
        try:
            material = files.parse(*files.read())
        except ValueError as error:
            findings.append(problem(str(error)))
            pem = None if toward_etcd else pem
        else:
            findings.append(_dates(files, material))
            pem = material.put_in(pem) if pem and toward_etcd else pem
            served = served if toward_etcd else material.put_in(served)
    if served.cert and (why := asyncio.run(transport_of(settings).why_unservable(served, settings))):
        findings.append(problem(f"--cert-file '{settings.cert_file}': {why}"))
    return findings, pem


def _dates(files: PemFiles, material: Material) -> Finding:
    if material.revoked is not None:
        return ok(
            f"{files.name} revokes {len(material.revoked)} certificate{'s' * (len(material.revoked) != 1)}"
        )
    now = time.time()
    if why := files.out_of_date(material, now):
        return problem(why)
    days = max(material.expires_at - now, 0) // 86_400
    text = f"{files.name} has {days:.0f} days left"
    return warning(f"{text}; renew it") if days < _RENEW_DAYS else ok(text)


def check_folders(settings: Settings) -> Iterator[Finding]:
    for listener in settings.listen:
        if listener.scheme == "unix" and not _can_write_in(folder := Path(listener.host).parent):
            yield problem(f"--listen '{listener}' needs a folder '{folder}' that this user can write to")
    if settings.state_dir:
        existing = next(p for p in (settings.state_dir, *settings.state_dir.parents) if os.path.lexists(p))
        if not _can_write_in(existing):
            yield warning(
                f"--state-dir '{settings.state_dir}' cannot be written to, so a restart will forget the "
                "members and their history; give a folder that this user owns"
            )


def _can_write_in(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK) and folder.is_dir()
