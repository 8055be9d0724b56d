"""Whether a proxy with given settings could reach etcd and serve."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from etcd_retry_proxy._check.files import check_certificates
from etcd_retry_proxy._check.findings import Finding, problem, warning
from etcd_retry_proxy._check.verdicts import judge
from etcd_retry_proxy._check.visit import Visit, Visitor
from etcd_retry_proxy._config.settings import Settings
from etcd_retry_proxy._core.address import Address
from etcd_retry_proxy._members.names import Name
from etcd_retry_proxy._ports import Pem
from etcd_retry_proxy._transport import transport_of
from etcd_retry_proxy._transport.names import look_up


def check_reach(settings: Settings, timeout: float, data_prefix: str | None = None) -> Iterator[Finding]:
    yield from map(problem, settings.warnings)
    findings, pem = check_certificates(settings)
    yield from findings
    if pem is None:
        yield warning("the endpoints were not tried, since that needs the files above")
    else:
        settings, visits = asyncio.run(_visit_all(settings, pem, timeout, data_prefix or ""))
        yield from judge(settings, visits, data_prefix)


async def _visit_all(
    settings: Settings, pem: Pem, timeout: float, data_prefix: str
) -> tuple[Settings, list[Visit]]:
    """The settings that it returns list each member of a headless name."""
    dial = partial(transport_of(settings).dial, pem=pem, settings=settings)

    async def endpoints_of(address: Address) -> list[Address]:
        name = Name(address, look_up, dial)
        if address.is_name:
            await name.refresh(timeout, timeout)
        return name.endpoints

    endpoints = tuple(chain(*await asyncio.gather(*map(endpoints_of, settings.endpoints))))
    visitors = (Visitor(settings, address, dial(address), timeout) for address in endpoints)
    visits = await asyncio.gather(*(visitor.visit(data_prefix) for visitor in visitors))
    return replace(settings, endpoints=endpoints), visits
