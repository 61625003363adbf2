"""Who may call the service: named API keys, their request rates, and the host names of a server without keys."""

import hashlib
import hmac
import ipaddress
import re
import socket
import time
from urllib.parse import urlsplit

from shardplan.errors import InputError
from shardplan_workers.store.job_model import ANONYMOUS, NOBODY


class Keys:
    def __init__(self, listed: str) -> None:
        """`name:key,name:key`. A name may have several keys, so that one can be replaced without a gap."""
        self._names: dict[bytes, str] = {}
        for number, entry in enumerate(filter(str.strip, listed.split(",")), 1):
            name, _, key = (part.strip() for part in entry.partition(":"))
            if not re.fullmatch(r"[A-Za-z0-9_.@-]{1,64}", name) or not re.fullmatch(r"[!-~]+", key):
                raise InputError(  # the entry itself may be a secret, so it is not quoted
                    f"Entry {number} of SHARDPLAN_API_KEYS is not name:key. A name has letters, digits "
                    "and . _ @ -, and a key is ASCII with no spaces or commas."
                )
            if name == NOBODY:
                raise InputError(
                    f"In SHARDPLAN_API_KEYS, the name '{name}' is the service's own. Choose another."
                )
            if (other := self._names.setdefault(_digest(key), name)) != name:
                raise InputError(
                    f"In SHARDPLAN_API_KEYS, '{other}' and '{name}' share a key. Give each its own."
                )
        if listed.strip() and not self._names:
            raise InputError("SHARDPLAN_API_KEYS is set but holds no key. Write name:key, or unset it.")

    def __bool__(self) -> bool:
        return bool(self._names)

    def caller(self, authorization: str) -> str | None:
        """Digests of equal length are compared, all of them, so the time taken tells nothing of a key."""
        if not self:
            return ANONYMOUS
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        matches = [name for digest, name in self._names.items() if hmac.compare_digest(digest, given)]
        return matches[0] if matches and scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class RateLimiter:
    """A token bucket for each name, which holds a second's requests."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self._buckets: dict[str, tuple[float, float]] = {}

    def wait_seconds(self, name: str) -> float:
        """Zero if a request may go ahead, which is then counted."""
        now, full = time.monotonic(), max(self.per_second, 1)
        tokens, then = self._buckets.get(name, (full, now))
        tokens = min(full, tokens + (now - then) * self.per_second)
        self._buckets[name] = (tokens - (tokens >= 1), now)
        return max(0, (1 - tokens) / self.per_second)


class Hosts:
    """The names that a server without keys answers to.

    A web page can point its own domain at this machine, and then read the replies as its own. Its requests still
    carry that domain as their Host. An IP address cannot be pointed elsewhere, so any is safe.
    """

    def __init__(self, listed: str) -> None:
        """`listed` has further names, with commas between them; `*` is any."""
        names = ["localhost", socket.gethostname(), *listed.split(",")]
        self._names = {_name(each.strip()) for each in names} - {""}

    def admits(self, header: str, bound: str | None) -> bool:
        """`bound` is the address at which the request arrived."""
        name = _name(header)
        if self._names & {name, "*"} or name == bound or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _name(host: str) -> str:
    """In lower case, without a port, brackets or a final dot."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
