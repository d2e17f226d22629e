"""Lets a SaaS's customers manage their own webhook endpoints."""

from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader
from pydantic import BaseModel

from outbox_relay import Admin, InvalidInput, NotFound

API_KEYS = {"key-of-acme": "acme", "key-of-globex": "globex"}  # stands in for your own sign-in
app = FastAPI()


def customers_admin(key: Annotated[str, Depends(APIKeyHeader(name="X-Api-Key"))]) -> Admin:
    return Admin(tenant=API_KEYS.get(key))  # a tenant of None is refused


Customer = Annotated[Admin, Depends(customers_admin)]


class Endpoint(BaseModel):
    url: str
    event_types: list[str] | None = None


@app.exception_handler(InvalidInput)
@app.exception_handler(NotFound)
def explain(request, error):
    return JSONResponse({"error": str(error)}, 404 if isinstance(error, NotFound) else 400)


@app.post("/endpoints")
def add_endpoint(endpoint: Endpoint, admin: Customer):
    added = admin.subscriptions.add(endpoint.url, event_types=endpoint.event_types)
    return {"id": added["id"], "secret": added["secret"]}


@app.get("/endpoints")
def list_endpoints(admin: Customer):
    return [{name: s[name] for name in ("id", "url", "health")} for s in admin.subscriptions.list()]


@app.post("/endpoints/{id}/replay")
def replay_failures(id: str, admin: Customer):
    return {"replayed": admin.dead_letters.replay(subscription=id)}
