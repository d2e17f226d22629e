"""`portal-token …`"""

import click

from outbox_relay.cli.output import admin, json_option, show


@click.group("portal-token")
def portal_token() -> None:
    """Let a customer into the portal, or shut them out."""


@portal_token.command()
@click.argument("tenant")
@click.option("--ttl", default="1h", show_default=True, help="How long it is good for.")
@json_option
def issue(tenant: str, ttl: str, as_json: bool) -> None:
    """Print a token. It signs a browser in at the portal's /#token=…"""
    token = admin().for_tenant(tenant).portal_token(ttl)
    show({"token": token}, as_json, token)


@portal_token.command()
@click.argument("tenant")
@json_option
def revoke(tenant: str, as_json: bool) -> None:
    """End all of a tenant's tokens, and their sessions."""
    count = admin().for_tenant(tenant).revoke_portal_tokens()
    show({"count": count}, as_json, f"Tokens and sessions ended: {count}.")
