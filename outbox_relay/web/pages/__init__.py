"""The pages. The portal has those of the console that concern a customer."""

from outbox_relay.web.pages import (
    dead_letters,
    deliveries,
    event_types,
    events,
    overview,
    subscription_actions,
    subscriptions,
)

_SHARED = [subscriptions.router, subscription_actions.router, deliveries.router, event_types.router]
PORTAL = [overview.portal_router, *_SHARED]
CONSOLE = [
    overview.router,
    subscription_actions.operators_router,
    event_types.operators_router,
    events.router,
    dead_letters.router,
    *_SHARED,
]
