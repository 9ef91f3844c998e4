"""Who may call: API keys and the admin key."""

import hashlib
import hmac

from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.tokens import Fault, RequestError


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Keys:
    """Compares digests, every one every time, so timing tells neither a key's length nor its place."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.required = bool(settings.api_keys)
        self._admin = None if settings.admin_key is None else _digest(settings.admin_key)
        self._known = [*map(_digest, settings.api_keys), *([self._admin] if self._admin else [])]

    def tenant(self, authorization: str) -> bytes:
        """The caller's identity, which its sessions and cached prefixes are private to."""
        if not self.required:
            return b""
        presented = self._presented(authorization)
        if not sum(hmac.compare_digest(presented, known) for known in self._known):
            problem = "does not know the key that was sent" if authorization else "needs an API key"
            advice = "set SHARDLINE_API_KEY, or SHARDLINE_ADMIN_KEY for plans and changes"
            raise RequestError(Fault.UNAUTHENTICATED, f"this server {problem}; {advice}")
        return presented

    def require_admin(self, authorization: str) -> None:
        self.tenant(authorization)
        if self._admin is None:
            if self.required:
                message = "changes are off: this server has API keys but no admin key (SHARDLINE_ADMIN_KEY)"
                raise RequestError(Fault.PERMISSION_DENIED, message)
        elif not hmac.compare_digest(self._presented(authorization), self._admin):
            raise RequestError(Fault.PERMISSION_DENIED, "changes need the admin key (SHARDLINE_ADMIN_KEY)")

    @staticmethod
    def _presented(authorization: str) -> bytes:
        scheme, _, key = authorization.strip().partition(" ")
        return _digest(key.strip() if scheme.lower() == "bearer" else "")


def prefix_scope(tenant: bytes, salt: str) -> bytes:
    """Equal only for one key and salt. It is the same on every gateway, and reveals neither."""
    return hashlib.blake2b(salt.encode(), key=tenant, digest_size=16).digest()
