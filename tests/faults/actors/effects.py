"""The table in which consumers record each event that they have acted on, in order."""

TABLE = """
create table effects (
    place bigserial, consumer text, event_id uuid, tenant text, type text, key integer, n integer
)
"""
INSERT = """
insert into effects (consumer, event_id, tenant, type, key, n)
values (%(consumer)s, %(event_id)s, %(tenant)s, %(type)s, %(key)s, %(n)s)
"""


def effect(consumer, event_id, payload):
    """The parameters of `INSERT`."""
    return payload | {"consumer": consumer, "event_id": event_id}
