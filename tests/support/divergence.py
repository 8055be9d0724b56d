"""Making one member's revisions differ from the others', while raft sees nothing wrong."""

from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.support.running import run
from tools import toolchain


async def diverge(cluster, member, by=-1):
    """Restart `member` with its revision off `by` so many, and wait until it serves.

    A negative number removes its newest revisions, so write at least that many and one more first.
    """
    tool = toolchain.path("shift-revision")
    await revision_of(member)  # It has now applied every write so far.
    await member.stop()
    await run(tool, f"--data-dir={member.data_dir}", f"--by={by}")
    member.start()
    await cluster.wait_healthy()


async def revision_of(member):
    """What a linearizable read on this member returns."""
    return pb.Reply.FromString(await member.call("KV/Range", pb.RangeRequest(key=b"health"))).header.revision
