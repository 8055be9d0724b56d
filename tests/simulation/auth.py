"""etcd's users, rights and simple tokens. Each member judges a call by the state that it has applied."""

from dataclasses import dataclass, replace

from etcd_retry_proxy._core.rpc import Code
from tests.simulation.store import refusal

ROOT_TOKEN = "root.0"
"""It is always good, as a signed token is. Stories use it where tokens are not the subject."""
CHANGES = ("AuthEnable", "AuthDisable", "UserChangePassword", "RoleGrantPermission", "RoleRevokePermission")
INVALID_TOKEN = "invalid auth token"
NO_USER = "user name is empty"
DENIED = "permission denied"
_CODES = {INVALID_TOKEN: Code.UNAUTHENTICATED, NO_USER: Code.INVALID_ARGUMENT, DENIED: Code.PERMISSION_DENIED}


def token_in(metadata):
    return dict(metadata).get("token") if metadata else None


def index_of(token):
    """A token names its user, and the log entry that made it."""
    return int(token.partition(".")[2])


def error(text):
    return refusal(_CODES[text], text)


@dataclass(frozen=True, eq=False)
class Auth:
    """The replicated state. There are two users: root, and alice, who may be given the keys under `/`."""

    enabled: bool = False
    alice_has_rights: bool = True
    tokens: frozenset = frozenset()
    revision: int = 0

    def after(self, method):
        return replace(self._changed_by(method), revision=self.revision + 1)

    def _changed_by(self, method):
        match method:
            case "AuthEnable":
                return replace(self, enabled=True)
            case "AuthDisable":
                return replace(self, enabled=False, tokens=frozenset())
            case "UserChangePassword":
                return replace(self, tokens=frozenset(t for t in self.tokens if not t.startswith("alice")))
        return replace(self, alice_has_rights=method == "RoleGrantPermission")

    def with_token(self, token):
        return replace(self, tokens=self.tokens | {token})

    def knows(self, token):
        return not self.enabled or token in (None, ROOT_TOKEN) or token in self.tokens

    def objection(self, token, key):
        """Why a caller whose token is known may not use `key`. None needs any login, and `b""` needs root."""
        if not self.enabled:
            return None
        if token is None:
            return NO_USER
        allowed = token.startswith("root") or key is None or (self.alice_has_rights and key.startswith(b"/"))
        return None if allowed else DENIED
