"""The operator's console and the customers' portal, each with a JSON API: fronts on `Admin`."""

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.middleware.base import RequestResponseEndpoint
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from outbox_relay.admin import Admin
from outbox_relay.errors import InvalidInput
from outbox_relay.version import VERSION
from outbox_relay.web import api, auth, errors, pages
from outbox_relay.web.site import Site

__all__ = ["console_app", "portal_app"]
_LARGEST_BODY = 1024 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def console_app(admin: Admin | None = None, token: str | None = None) -> FastAPI:
    """An ASGI application. Both arguments come from the settings if they are left out."""
    admin = admin or Admin()
    if not (token := token or admin.settings.admin_token):
        raise InvalidInput("OUTBOX_ADMIN_TOKEN is not set")
    return _application("outbox-relay", Site(admin, token), api.for_operators(), pages.CONSOLE)


def portal_app(admin: Admin | None = None) -> FastAPI:
    """An ASGI application, in which each customer sees only the tenant that its token names."""
    return _application("Webhooks", Site(admin or Admin(), None), api.for_tenants(), pages.PORTAL)


def _application(
    title: str, site: Site, calls: list[APIRouter], its_pages: list[APIRouter]
) -> FastAPI:
    app = FastAPI(
        title=title,
        version=VERSION,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two would load scripts from outside
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=errors.HANDLERS,
    )
    app.state.site = site
    for router in calls:
        app.include_router(router)
    for router in (auth.router, *its_pages):
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__name__, "static")]))
    # The last one added sees a request first.
    app.middleware("http")(auth.admit)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_LARGEST_BODY)
    app.middleware("http")(_add_headers)
    return app


async def _add_headers(request: Request, proceed: RequestResponseEndpoint) -> Response:
    response = await proceed(request)
    response.headers.update(_HEADERS)
    return response
