"""The catalogue."""

from fastapi import Request, Response

from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import counted
from outbox_relay.web.confirming import ASKS, Plan, ask_then_act
from outbox_relay.web.pages.subscription_form import FormFields, text_of
from outbox_relay.web.rendering import render
from outbox_relay.web.site import TheAdmin
from outbox_relay.web.submissions import Done, page_router
from outbox_relay.web.wording import Problem, attempt

_LABELS = {"name": "Name", "description": "Description", "schema": "Schema", "example": "Example"}
_MOST_NAMED = 20
router, operators_router = page_router("/event-types"), page_router("/event-types")


@router.get("")
def catalogue(request: Request, admin: TheAdmin) -> Response:
    return render(request, "event_types", types=admin.event_types.list())


@operators_router.get("/publish")
def publishing(request: Request, admin: TheAdmin, name: str = "") -> Response:
    form = {"name": name}
    for found in admin.event_types.list():
        if found["name"] == name:
            documents = {"schema": found["schema"], "example": found["example"]}
            form |= {
                n: to_json(v, 2, ascii_only=False) for n, v in documents.items() if v is not None
            }
            form["description"] = found["description"] or ""
    return render(request, "event_type_form", form=form, labels=_LABELS)


@operators_router.post("/publish")
def publish(request: Request, admin: TheAdmin, form: FormFields) -> Response:
    """A new one whose name is taken changes only what was filled in."""
    said = {field: text_of(form, field) for field in _LABELS if field != "name"}
    name = text_of(form, "name") or ""
    replace = name == request.query_params.get("name")
    result = attempt(_LABELS, lambda: admin.event_types.publish(name, **said, replace=replace))
    if isinstance(result, Problem):
        return render(request, "event_type_form", form=form, labels=_LABELS, problem=result)
    return Done("event-types", f"Published {result['name']}.")


@operators_router.api_route("/unpublish", methods=ASKS)
def unpublish(request: Request, admin: TheAdmin, name: str) -> Response:
    cut_off = admin.event_types.unpublish(name, dry_run=True)
    details = ["Customers will no longer see this type, or its events."]
    if cut_off:
        details.append(
            f"This cuts off {counted(len(cut_off), 'subscription')}, "
            "and discards what they have queued of it."
        )

    def act() -> Done:
        admin.event_types.unpublish(name, force=bool(cut_off))
        return Done("event-types", f"Unpublished {name}.")

    items = [f"{row['name'] or row['id']} of {row['tenant']}" for row in cut_off[:_MOST_NAMED]]
    plan = Plan(
        f"Unpublish {name}?", details, "Unpublish", "event-types", act, len(cut_off), {}, items
    )
    return ask_then_act(request, plan)
