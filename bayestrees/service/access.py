"""Access control. It imports no web library, so that invalid settings fail immediately."""

import hashlib
import hmac
import ipaddress
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from bayestrees.errors import InputError

TOKEN_VARIABLE = "BAYESTREES_TOKEN"
SESSION_COOKIE = "bayestrees_pass"
SESSION_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Access:
    """The service's access control settings.

    Parameters
    ----------
    host : the address that the server listens on.
    token : the bearer token. Required if `host` is not loopback or `allowed_hosts` is set.
    allowed_hosts : additional host names to accept in the `Host` header.
    """

    host: str = "127.0.0.1"
    token: str = field(default="", repr=False)
    allowed_hosts: Iterable[str] = ()

    def __post_init__(self) -> None:
        host_names = frozenset(map(_parse_host_name, self.allowed_hosts))
        object.__setattr__(self, "token", self.token.strip())
        object.__setattr__(self, "allowed_hosts", host_names)
        if not self.token and (self.exposed or host_names):
            raise InputError(
                "Expected a token, because other machines could reach the service at "
                f"{min(host_names, default=self.host)!r}; got none. Set the environment variable "
                f"{TOKEN_VARIABLE} to a long random string, or listen on 127.0.0.1 only."
            )

    @property
    def exposed(self) -> bool:
        """Whether `host` is not a loopback address."""
        return not _is_loopback(self.host)

    def is_allowed_host(self, host_header: str) -> bool:
        """Check the `Host` header, to prevent DNS rebinding."""
        name = _parse_host_name(host_header)
        if self.exposed and (not self.allowed_hosts or _parse_ip_address(name)):
            return True  # the token prevents rebinding, and health probes use IP addresses
        return _is_loopback(name) or name in self.allowed_hosts

    def is_valid_token(self, token: str) -> bool:
        """Compare in constant time."""
        return hmac.compare_digest(token.strip().encode(), self.token.encode())

    def create_session_cookie(self) -> str:
        """A signed expiry time, which proves a sign-in without containing the token."""
        return self._sign_text(str(int(time.time()) + SESSION_SECONDS))

    def is_valid_session(self, cookie: str) -> bool:
        """Whether `cookie` was signed with this token and has not expired."""
        expiry = cookie.partition(".")[0]
        is_authentic = hmac.compare_digest(cookie.encode(), self._sign_text(expiry).encode())
        return is_authentic and int(expiry) > time.time()

    def _sign_text(self, text: str) -> str:
        return f"{text}.{hmac.new(self.token.encode(), text.encode(), hashlib.sha256).hexdigest()}"


def _parse_host_name(host_and_port: str) -> str:
    """The lowercase name without the port, or "" if it is malformed."""
    try:
        return urlsplit(f"//{host_and_port}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    """No DNS lookup, because a name that resolves to loopback can later resolve elsewhere."""
    address = _parse_ip_address(name)
    return name.lower() == "localhost" or bool(address and address.is_loopback)


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
