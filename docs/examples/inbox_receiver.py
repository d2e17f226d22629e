"""A receiver whose changes happen exactly once, for single events and for batches."""

import json
import os

import psycopg
from fastapi import FastAPI, HTTPException, Request

from outbox_relay import InvalidSignature, receive_in_tx, verify

app = FastAPI()


@app.post("/webhooks", status_code=204)
async def receive(request: Request):
    body = await request.body()
    try:
        verify(body, request.headers, os.environ["WEBHOOK_SECRET"])
    except InvalidSignature as error:
        raise HTTPException(401, str(error)) from None

    parsed = json.loads(body)
    # Leaving this block commits. Answer only after that.
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as conn:
        for event in parsed if isinstance(parsed, list) else [parsed]:
            if await receive_in_tx(conn, "accounting", event["id"]):
                await conn.execute("insert into revenue values (%s)", [event["data"]["amount"]])
