"""Cuts a catch-up into the messages that a watch would have got, had it never been resumed.

etcd sends a watch that is behind up to 1,000 revisions in one message, whatever their size. Most clients
refuse a message over 4 MiB, and a direct watch that kept up would never have been sent one.
"""

from collections.abc import Sequence
from itertools import groupby

from etcd_retry_proxy._wire import etcd_pb2 as pb


def by_revision(parts: Sequence[pb.WatchResponse]) -> list[pb.WatchResponse]:
    """One response for each revision, from all the fragments of one response. It uses `parts` up.

    Where etcd has cut inside a revision, that cut stays, as a fragment. Each header names the revision of
    its events, since some clients resume from the header.
    """
    pieces: list[pb.WatchResponse] = []
    for part in parts:
        events = part.events
        revision = events[0].kv.mod_revision
        if pieces and pieces[-1].header.revision == revision:
            pieces[-1].fragment = True
        part.fragment = False
        if revision == events[-1].kv.mod_revision:
            part.header.revision = revision
            pieces.append(part)
            continue
        taken = list(events)
        del events[:]
        for revision, group in groupby(taken, lambda event: event.kv.mod_revision):
            piece = pb.WatchResponse()
            piece.CopyFrom(part)
            piece.header.revision = revision
            piece.events.extend(group)
            pieces.append(piece)
    return pieces
