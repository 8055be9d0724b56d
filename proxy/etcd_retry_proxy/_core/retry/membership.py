"""Reading the fate of a membership change from member lists."""

from dataclasses import dataclass

from etcd_retry_proxy._core.retry import methods
from etcd_retry_proxy._wire import etcd_pb2 as pb


@dataclass(frozen=True, slots=True)
class Change:
    """A MemberAdd, MemberPromote or MemberRemove."""

    method: methods.Method
    request: bytes

    @property
    def waits_its_turn(self) -> bool:
        return self.method is not methods.MEMBER_REMOVE

    @property
    def repeatable(self) -> bool:
        """Member IDs are never reused, so a late promote or remove cannot act twice. A late add could."""
        return self.method is not methods.MEMBER_ADD

    def reply_if_made(self, before: pb.MemberListResponse, after: pb.MemberListResponse) -> bytes | None:
        """The reply to the change, if the lists show it. That they do not proves nothing."""
        if before.header.cluster_id != after.header.cluster_id:
            return None
        was, now = self._subject(before), self._subject(after)
        if self.method is methods.MEMBER_ADD:
            if now is None or any(member.id == now.id for member in before.members):
                return None
            if now.is_learner and not pb.MemberAddRequest.FromString(self.request).is_learner:
                return None  # A voter never becomes a learner, so this is another caller's.
            return pb.MemberAddResponse(
                header=after.header, member=now, members=after.members
            ).SerializeToString()
        if self.method is methods.MEMBER_PROMOTE:
            made = was is not None and was.is_learner and now is not None and not now.is_learner
        else:
            made = was is not None and now is None
        return after.SerializeToString() if made else None

    def _subject(self, listed: pb.MemberListResponse) -> pb.Member | None:
        if self.method is methods.MEMBER_ADD:
            urls = {url.strip().lower() for url in pb.MemberAddRequest.FromString(self.request).peer_urls}
            return next((m for m in listed.members if {url.lower() for url in m.peer_urls} == urls), None)
        member_id = pb.MemberRequest.FromString(self.request).id
        return next((member for member in listed.members if member.id == member_id), None)


def learners(listed: pb.MemberListResponse) -> int:
    return sum(member.is_learner for member in listed.members)
