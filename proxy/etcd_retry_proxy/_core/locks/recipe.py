"""What every recipe has in common. Events go in as method calls, and each returns the next steps."""

from dataclasses import dataclass, replace

from etcd_retry_proxy._core.retry import outcomes
from etcd_retry_proxy._core.retry.methods import Method
from etcd_retry_proxy._core.rpc import Caller, Code, Failure, Origin, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb


@dataclass(frozen=True, slots=True)
class Ask:
    """Make an ordinary call, with its retries and receipts. Its end is `answered` or `failed`."""

    method: Method
    request: bytes
    caller: Caller


@dataclass(frozen=True, slots=True)
class Watch:
    """Open an ordinary watch, which moves between members. Its events are `watched` and `watch_ended`."""

    request: bytes
    caller: Caller


@dataclass(frozen=True, slots=True)
class Pause:
    """Call `woke` after `Timing.recipe_retry`."""


@dataclass(frozen=True, slots=True)
class Tell:
    """Send a message on the caller's stream."""

    message: bytes


@dataclass(frozen=True, slots=True)
class Done:
    """The end of a recipe that has no answer to give."""

    problem: str = ""


Step = Ask | Watch | Pause | Tell | Done | Reply | Failure
"""Every step but `Tell` ends the call, watch or pause that came before it."""


class Recipe:
    """One call of a client. The constructors raise `DecodeError` for a request that cannot be read."""

    def begin(self, now: float) -> list[Step]:
        raise NotImplementedError

    def answered(self, reply: bytes, now: float) -> list[Step]:
        raise NotImplementedError

    def failed(self, failure: Failure, now: float) -> list[Step]:
        return [as_etcd_words_it(failure)]

    def watched(self, response: pb.WatchResponse, now: float) -> list[Step]:
        raise NotImplementedError

    def watch_ended(self, failure: Failure | None, now: float) -> list[Step]:
        return [Pause()]

    def woke(self, now: float) -> list[Step]:
        raise NotImplementedError

    def history_changed(self, now: float) -> list[Step]:
        """etcd was restored. Revisions will repeat, so nothing that names an old one may be sent."""
        return [outcomes.OUTCOME_UNKNOWN]

    def left(self, now: float) -> "Recipe | None":
        """The call has ended without a reply. Returns what goes on in its place, with any open `Ask`."""
        return None


def refusal(message: str) -> Failure:
    """An error of etcd's recipes, which are plain Go errors and so have no code."""
    return Failure(Code.UNKNOWN, message, reason="answer")


def as_etcd_words_it(failure: Failure) -> Failure:
    """A member's in-process client keeps an inner error's text and drops its code (rpctypes.Error).

    A retryable error keeps its code, which tells the client to ask again.
    """
    if (
        failure.origin is Origin.ETCD
        and failure.message.startswith("etcdserver: ")
        and not is_retryable(failure)
    ):
        return replace(failure, code=Code.UNKNOWN)
    return failure


def is_retryable(failure: Failure) -> bool:
    return outcomes.verdict_of(failure).retryable


def leaves_doubt(failure: Failure) -> bool:
    """Whether a write was lost from sight, so that it may have applied or still may."""
    if failure in (outcomes.CALLER_GAVE_UP, outcomes.DEADLINE_PASSED):
        return False  # These end only a write that is in no doubt.
    verdict = outcomes.verdict_of(failure)
    return verdict.retryable and verdict.outcome is outcomes.Outcome.UNKNOWN
