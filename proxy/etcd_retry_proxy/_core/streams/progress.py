"""Manual watch progress: when to ask for it, which replies to believe, and which to pass on.

etcd answers a progress request for the whole stream, or drops it without a word if any watch is catching
up (server/storage/mvcc/watchable_store.go).
"""


class Progress:
    def __init__(self) -> None:
        self.awaited: int | None = None
        """The client has asked, and waits for at least this revision."""
        self._least = 0
        """What its oldest open request waits for. Were each new request to raise the bar, a client that
        keeps asking would get no reply from a stream that is always a little behind."""
        self._wanted = 0
        """How many replies the client may still get. The proxy's own requests draw more."""
        self._unanswered = 0
        self._outdated = 0
        self._outdated_through = 0

    def upstream_lost(self) -> None:
        self._unanswered = self._outdated = self._outdated_through = 0

    def client_asked(self, seen_revision: int) -> None:
        # One connection would never report less than a write that it had already acknowledged.
        if self.awaited is None:
            self._least = seen_revision
        self.awaited = seen_revision
        self._wanted += 1

    def drop_requests(self) -> None:
        """The client's requests have nothing left to report on."""
        self.awaited, self._wanted = None, 0

    def sent(self) -> None:
        self._unanswered += 1
        if self.awaited is None:
            self._wanted = 0

    def watch_created(self, revision: int) -> None:
        """A reply made before this watch existed does not cover it, yet can arrive after its `created`."""
        self._outdated = self._unanswered
        self._outdated_through = max(self._outdated_through, revision)

    def covers_every_watch(self, revision: int) -> bool:
        """Take a reply.

        It is newer than every watch if its revision is, or once all older requests are answered.
        """
        self._unanswered = max(self._unanswered - 1, 0)
        if revision > self._outdated_through:
            self._outdated = 0
        if self._outdated:
            self._outdated -= 1
            return False
        return True

    def goes_to_client(self, revision: int) -> bool:
        """Take a true reply."""
        if not self._wanted or revision < self._least:
            return False
        self._wanted -= 1
        if self.awaited is not None and revision < self.awaited:
            self._least = self.awaited
        else:
            self.awaited = None
        return True
