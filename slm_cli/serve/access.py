"""Who may use the server: the checks of Host, Origin and the key, before anything else is read."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers

from slm_cli.serve.protocol import ApiError

_OPEN_PATHS = ("/", "/health")  # neither shows anything of the model
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: tuple[str, ...] | None = ()
    """The names of this server besides the loopback ones. None is any, for a server that the key guards."""
    origins: tuple[str, ...] = ()
    """The sites whose pages may call it, besides its own."""

    def check_site(self, headers: Headers) -> None:
        """Any web page can send requests to a loopback port.

        Its browser names the page in Origin. With DNS rebinding that is the server's own, but Host is not.
        """
        host = headers.get("host", "").lower()
        name = next(filter(None, match.groups())) if (match := _HOST.fullmatch(host)) else ""
        if self.hosts is not None and not (is_loopback(name) or name in self.hosts):
            raise ApiError(
                "The request's Host is not this machine. Use localhost, or give slm serve --allow-host.",
                403,
            )
        origin = headers.get("origin", f"http://{host}").lower()
        if origin not in (f"http://{host}", f"https://{host}", *self.origins):
            raise ApiError(
                "Pages of that Origin may not call this server. See --allow-origin of slm serve.", 403
            )

    def check_key(self, path: str, headers: Headers) -> None:
        if self.api_key is None or path in _OPEN_PATHS:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self.api_key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            raise ApiError(
                'The API key is missing or wrong. Send it as "Authorization: Bearer KEY".',
                401,
                code="invalid_api_key",
            )
