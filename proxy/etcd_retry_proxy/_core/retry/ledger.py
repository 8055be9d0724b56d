"""One request's attempts, and what they allow: to send it again, to wait, or to answer."""

from google.protobuf.message import DecodeError

from etcd_retry_proxy._core.retry import txn
from etcd_retry_proxy._core.retry.methods import Safety
from etcd_retry_proxy._core.retry.outcomes import Outcome, Verdict, as_unknown
from etcd_retry_proxy._core.rpc import Failure, Reply
from etcd_retry_proxy._wire import etcd_pb2 as pb


class Ledger:
    """Unknown is sticky: once a write's attempt is unknown, it ends in a proven success or as unknown."""

    def __init__(self, safety: Safety, request: bytes) -> None:
        self._safety = safety
        self._request = request
        self._open = 0
        self.answer: Reply | Failure | None = None
        """What the caller is to be told, once that is known."""
        self.overlapped = False
        """A guarded Txn was sent while an earlier attempt was in doubt."""
        self.applied = False
        """One of its overlapping attempts succeeded."""
        self._unknown: Failure | None = None
        self._refusal: Reply | Failure | None = None
        """An attempt's final "no". It is the answer only if no other attempt can have applied."""
        self._stopped = False

    @property
    def in_doubt(self) -> bool:
        """Whether some attempt may have changed etcd, or still may."""
        return (self._open > 0 or self._unknown is not None) and self._safety is not Safety.REPEATABLE

    @property
    def may_send(self) -> bool:
        return not self._stopped and (not self.in_doubt or self._is_guarded())

    def sent(self) -> None:
        if self.in_doubt:
            self.overlapped = True
        self._open += 1

    def answered(self, reply: Reply) -> None:
        self._open -= 1
        if not self.overlapped:
            self.answer = reply
        elif pb.TxnResponse.FromString(reply.body).succeeded:
            # A guarded Txn can apply only once, so any success is true.
            self.answer, self.applied = reply, True
        else:
            # The compare may have failed against our own earlier attempt.
            self._refuse(reply)

    def failed(self, failure: Failure, verdict: Verdict) -> None:
        self._open -= 1
        if self._safety is Safety.REPEATABLE:
            if not verdict.retryable:
                self.answer = failure
        elif verdict.outcome is Outcome.FINAL:
            self._refuse(failure)
        else:
            if verdict.outcome is Outcome.UNKNOWN:
                self._unknown = failure
                self._stopped |= not (verdict.retryable and self._is_guarded())
            self._conclude()

    def give_up(self, failure: Failure) -> Failure:
        """The error with which to stop waiting, for the reason that `failure` states."""
        return as_unknown(self._unknown or failure) if self.in_doubt else failure

    def _refuse(self, refusal: Reply | Failure) -> None:
        self._refusal, self._stopped = refusal, True
        self._conclude()

    def _conclude(self) -> None:
        if self._stopped and not self._open and not self.applied:
            self.answer = as_unknown(self._unknown) if self._unknown else self._refusal

    def _is_guarded(self) -> bool:
        try:
            return self._safety is Safety.TXN and txn.is_guarded(pb.TxnRequest.FromString(self._request))
        except DecodeError:
            return False
