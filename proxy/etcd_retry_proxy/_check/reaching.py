"""Whether a proxy with given settings could reach etcd and serve."""

import asyncio
from collections.abc import Iterator

from etcd_retry_proxy._check.files import check_certificates
from etcd_retry_proxy._check.findings import Finding, problem, warning
from etcd_retry_proxy._check.verdicts import judge
from etcd_retry_proxy._check.visit import Visit, Visitor
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import transport_of


def check_reach(settings: Settings, timeout: float, data_prefix: str | None = None) -> Iterator[Finding]:
    yield from map(problem, settings.warnings)
    findings, pem = check_certificates(settings)
    yield from findings
    if pem is None:
        yield warning("the endpoints were not tried, since that needs the files above")
    else:
        visits = asyncio.run(_visit_all(settings, pem, timeout, data_prefix or ""))
        yield from judge(settings, visits, data_prefix)


async def _visit_all(settings: Settings, pem: Pem, timeout: float, data_prefix: str) -> list[Visit]:
    dial = transport_of(settings).dial
    visitors = (
        Visitor(settings, address, dial(address, pem, settings), timeout) for address in settings.endpoints
    )
    return await asyncio.gather(*(visitor.visit(data_prefix) for visitor in visitors))
