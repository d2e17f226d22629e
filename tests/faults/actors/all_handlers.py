"""The same application with the other kinds of handler, which take seconds to import."""

import asyncio
import os
import time
from uuid import UUID

import django
from django.conf import settings
from django.db import models
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from outbox_relay.django import relay as django_relay
from tests.faults.actors import effects
from tests.faults.actors.consumers import PAID
from tests.faults.actors.handler import misbehave, relay

URL = os.environ["OUTBOX_DATABASE_URL"]
_options = conninfo_to_dict(URL)
_database = {"ENGINE": "django.db.backends.postgresql", "NAME": _options.pop("dbname")}
settings.configure(DATABASES={"default": _database | {"OPTIONS": _options}})
django.setup()


class DjangoEffect(models.Model):
    place = models.BigAutoField(primary_key=True)
    consumer, tenant, type = (models.TextField(null=True) for _ in range(3))
    key, n = (models.IntegerField(null=True) for _ in range(2))
    event_id = models.UUIDField()

    class Meta:
        app_label, db_table = "faults", "effects"


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    place: Mapped[int] = mapped_column(primary_key=True)
    consumer: Mapped[str]
    event_id: Mapped[UUID]
    tenant: Mapped[str | None]
    type: Mapped[str]
    key: Mapped[int | None]
    n: Mapped[int]


def _columns(consumer, event):
    facts = {name: event.payload[name] for name in ("tenant", "type", "key", "n")}
    return facts | {"consumer": consumer, "event_id": event.id}


def _url(driver):
    return make_url(URL).set(drivername=f"postgresql+{driver}")


@relay.handler("batch", types=[PAID], batch_size=20, timeout="30s")
def in_batches(conn, events):
    effects.record(conn, "batch", [(event.id, event.payload) for event in events])
    time.sleep(max(misbehave(event, failing=0.002) for event in events))


@relay.handler("session", session=sessionmaker(create_engine(_url("psycopg2"))))
def on_a_session(session, event):
    session.add(Effect(**_columns("session", event)))
    session.commit()
    time.sleep(misbehave(event))


@relay.handler("async-session", session=async_sessionmaker(create_async_engine(_url("asyncpg"))))
async def on_an_async_session(session, event):
    session.add(Effect(**_columns("async-session", event)))
    await session.flush()
    await asyncio.sleep(misbehave(event))


@django_relay.handler("django")
def in_django(event):
    DjangoEffect.objects.create(**_columns("django", event))
    time.sleep(misbehave(event))


relay._handlers |= django_relay.handlers  # so that each process has every kind
