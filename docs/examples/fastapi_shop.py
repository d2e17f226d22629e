"""FastAPI with async SQLAlchemy, and a relay in the same process."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import BaseModel
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from outbox_relay import Event, Relay, emit_in_tx

url = make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_async_engine(url)
sessions = async_sessionmaker(engine)
relay = Relay()


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    packed: Mapped[bool] = mapped_column(default=False)


class OrderPlaced(BaseModel):
    id: int
    item: str


@relay.handler("pack", types=["order.placed"], session=sessions)
async def pack(session: AsyncSession, event: Event[OrderPlaced]):
    order = await session.get_one(Order, event.payload.id)
    order.packed = True


@asynccontextmanager
async def lifespan(app):
    async with engine.begin() as conn:
        await conn.run_sync(Base.metadata.create_all)
    async with relay:
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders")
async def place_order(item: str):
    async with sessions.begin() as session:
        session.add(order := Order(item=item))
        await session.flush()
        await emit_in_tx(session, "order.placed", OrderPlaced(id=order.id, item=item), key=order.id)
        return {"id": order.id}
