"""What kube-apiserver's users see when the proxy itself goes away."""

import pytest

from tests.support import exceeds
from tests.support.kubernetes_load import KubernetesLoad


@pytest.mark.long
async def test_restarting_the_proxy_gives_no_wrong_answer_and_no_relist(
    make_cluster, make_proxy, make_apiserver
):
    proxy = await make_proxy(await make_cluster(), listen="unix")
    api = await make_apiserver(proxy)

    async with KubernetesLoad(api) as load:
        relists = await api.relists()
        for kill in (False, True, False, True):
            await proxy.restart(kill=kill)
            await load.progress()

    assert not load.report.wrong_answers, load.report
    assert await api.relists() == relists
    await exceeds(proxy, "open_streams", 0, method="Watch/Watch")
