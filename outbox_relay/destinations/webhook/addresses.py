"""Where a request goes. Only public addresses are dialled, unless their network is allowed."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from yarl import URL

from outbox_relay.errors import InvalidInput

MEND = "list its network in OUTBOX_ALLOW_NETWORKS or OUTBOX_OPERATOR_NETWORKS"
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Not public, though some releases of Python say that they are.
_SPECIAL = (IPv4Network("192.0.0.0/24"), IPv4Network("192.88.99.0/24"), IPv6Network("3fff::/20"))


def parse_url(text: str) -> URL:
    """Keeps the path and query as they were written, since some receivers sign or route by them."""
    try:
        tidy = URL(text)
    except ValueError:
        raise InvalidInput("the host of url is not a valid name or address") from None
    if not text.isascii():
        return tidy
    written = URL(text, encoded=True)
    return URL(f"{tidy.scheme}://{tidy.raw_authority}{written.raw_path_qs}", encoded=True)


def refusal(text: str, allowed: Sequence[IPv4Network | IPv6Network]) -> str | None:
    """Why this IP address may not be dialled, if it may not."""
    address = _unwrap(ip_address(text))
    if _is_public(address) or any(address in network for network in allowed):
        return None
    return f"{address} is not a public address"


def why_blocked(text: str, allowed: Sequence[IPv4Network | IPv6Network]) -> str | None:
    """The same for what may not be an address at all."""
    try:
        return refusal(text, allowed)
    except ValueError:
        return "write the IP address in its usual form"


def _unwrap(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    return (
        address.is_global
        and not address.is_multicast
        and (address.version == 4 or address in _GLOBAL_UNICAST)
        and not any(address in network for network in _SPECIAL)
    )
