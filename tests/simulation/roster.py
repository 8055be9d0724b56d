"""etcd's member list, and its rules for changing it. A member that a client adds never starts."""

import itertools

from etcd_retry_proxy._core.rpc import Code
from etcd_retry_proxy._wire import etcd_pb2 as pb
from tests.simulation.store import refusal

CHANGES = ("MemberAdd", "MemberPromote", "MemberRemove")
_CATCH_UP_SECONDS = 0.2
_FIRST_ADDED_ID = 0xA001


def url_of(machine):
    """The port is the machine's number. Nothing is dialled."""
    return f"http://127.0.0.1:{machine}"


def _entry(member):
    return pb.Member(
        id=member.id,
        name=str(member),
        peer_urls=[url_of(100 + member.machine)],
        client_urls=[url_of(member.machine)],
    )


class Roster:
    def __init__(self, members, now):
        self.members = {member.id: _entry(member) for member in members}
        self.listed = 0, self._list()
        """The number of changes so far, and the list as a reply's body."""
        self._ids, self._now = itertools.count(_FIRST_ADDED_ID), now
        self._in_sync_at = {}

    def replace(self, old, new):
        """What an operator does with `member remove` and `member add`. `old` may be None."""
        if old:
            del self.members[old.id]
        self.members[new.id] = _entry(new)
        self.listed = self.listed[0] + 1, self._list()

    def find(self, url):
        return next((member for member in self.members.values() if url in member.peer_urls), None)

    def change(self, method, request):
        """The reply's body, and the ID of the member that changed. Raises etcd's refusal."""
        if method == "MemberAdd":
            member = self._add(pb.MemberAddRequest.FromString(request))
            reply = pb.MemberAddResponse(member=member, members=self.members.values()).SerializeToString()
        else:
            member = self.members.get(pb.MemberRequest.FromString(request).id)
            if member is None:
                raise refusal(Code.NOT_FOUND, "member not found")
            self._promote(member) if method == "MemberPromote" else self.members.pop(member.id)
            reply = self._list()
        self.listed = self.listed[0] + 1, self._list()
        return reply, member.id

    def _add(self, request):
        if self.find(request.peer_urls[0]):
            raise refusal(Code.FAILED_PRECONDITION, "Peer URLs already exists")
        if any(member.is_learner for member in self.members.values()):
            raise refusal(Code.FAILED_PRECONDITION, "too many learner members in cluster")
        member = pb.Member(id=next(self._ids), peer_urls=request.peer_urls, is_learner=request.is_learner)
        self.members[member.id], self._in_sync_at[member.id] = member, self._now() + _CATCH_UP_SECONDS
        return member

    def _promote(self, member):
        if not member.is_learner:
            raise refusal(Code.FAILED_PRECONDITION, "can only promote a learner member")
        if self._now() < self._in_sync_at[member.id]:
            raise refusal(
                Code.FAILED_PRECONDITION, "can only promote a learner member which is in sync with leader"
            )
        member.is_learner = False

    def _list(self):
        return pb.MemberListResponse(members=self.members.values()).SerializeToString()
