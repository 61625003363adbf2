"""Which names a server without keys answers to.

A web page can point its own domain at this machine, and then read the replies as its own. Its requests still
carry that domain as their Host. An IP address cannot be pointed elsewhere, so any is safe.
"""

import ipaddress
import socket
from urllib.parse import urlsplit


class Hosts:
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
