"""The web console and its JSON API: fronts on `Admin`, with no logic of their own."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.middleware.base import RequestResponseEndpoint
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from outbox_relay.admin import Admin
from outbox_relay.version import VERSION
from outbox_relay.web import api, auth, errors, pages, subscription_pages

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


def console_app(admin: Admin, token: str) -> FastAPI:
    app = FastAPI(
        title="outbox-relay",
        version=VERSION,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two would load scripts from outside
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=errors.HANDLERS,
    )
    app.state.admin, app.state.token = admin, token
    app.include_router(api.router)
    app.include_router(auth.router, include_in_schema=False)
    for router in (pages.router, subscription_pages.router):
        app.include_router(router, include_in_schema=False, dependencies=[Depends(auth.check_form)])
    app.mount("/static", StaticFiles(packages=[(__name__, "static")]))
    # The last one added sees a request first.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_LARGEST_BODY)
    app.middleware("http")(auth.require_token)
    app.middleware("http")(_add_headers)
    return app


async def _add_headers(request: Request, proceed: RequestResponseEndpoint) -> Response:
    response = await proceed(request)
    response.headers.update(_HEADERS)
    return response
