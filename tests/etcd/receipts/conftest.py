import pytest

pytest.register_assert_rewrite("tests.etcd.receipts.rig")

from tests.etcd.receipts.rig import open_rig  # noqa: E402


@pytest.fixture(scope="module")
async def rig():
    """Shared by a file's tests, which leave it healthy."""
    async with open_rig() as shared:
        yield shared


@pytest.fixture
async def own_rig(start, request):
    """`await own_rig(*flags, **options)`: as `open_rig`. A failed test shows its proxy's log."""

    async def make(*flags, **options):
        made = request.node.funcargs["own rig"] = await start(open_rig(*flags, **options))
        return made

    return make
