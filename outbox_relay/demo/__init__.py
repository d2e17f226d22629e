"""`outbox-relay demo`: a whole system on this machine, and a report of what it was seen to do."""

import signal
import sys
import time

import click

from outbox_relay.demo.stage import Stage, set_stage
from outbox_relay.errors import OutboxError

_CROWD = 600


def run_demo(with_console: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that everything is cleaned up
    started = time.monotonic()
    click.echo("Starting a throwaway Postgres, a receiver and two relays…")
    with set_stage() as stage:
        if with_console:
            from outbox_relay.demo.traffic import run_with_console

            run_with_console(stage)
            return
        stage.admin.subscriptions.add(stage.receiver.url, name="shop", secret=stage.secret)
        for number, scene in enumerate((_commit, _rollback, _retry, _crash), 1):
            click.secho(f"\n{number}. {scene.__doc__}", bold=True)
            scene(stage)
    click.echo(f"\nAll as promised, in {time.monotonic() - started:.0f} s. Nothing is left behind.")


def _commit(stage: Stage) -> None:
    """A committed event is delivered"""
    started = time.monotonic()
    event_id = stage.place_order(1)
    request = stage.receiver.wait_for(1)[0]
    stage.wait_until_idle()
    _observe(
        f"event {event_id} arrived {(request.received_at - started) * 1000:.0f} ms after its "
        "transaction began, and its signature was verified",
        stage.count("effects") == 1,
    )
    click.echo(f"     {request.body.decode()}")


def _rollback(stage: Stage) -> None:
    """A rolled-back event is not"""
    event_id = stage.place_order(2, commit=False)
    stage.place_order(3)
    stage.wait_until_idle()
    seen = len(stage.requests_for(event_id))
    _observe(
        f"event {event_id} was rolled back: {seen} requests, though a later one came", not seen
    )


def _retry(stage: Stage) -> None:
    """A failure is retried"""
    stage.failures_to_come = 2
    event_id = stage.place_order(4)
    stage.wait_until_idle()
    history = stage.admin.events.story(event_id)["deliveries"][0]["history"]
    statuses = [attempt["status"] for attempt in history]
    _observe(f"event {event_id} got the answers {statuses}", statuses == [503, 503, 200])


def _crash(stage: Stage) -> None:
    """A relay is killed mid-run, and the effects still add up"""
    before, stage.delay = len(stage.receiver.requests), 0.05
    stage.place_orders(range(100, 100 + _CROWD))
    stage.receiver.wait_for(before + _CROWD // 3)
    stage.relays[0].kill()
    click.echo(f"   sent SIGKILL to relay {stage.relays[0].pid} amid {_CROWD} orders")
    stage.wait_until_idle()
    repeats = len(stage.receiver.requests) - before - _CROWD
    orders, effects, wrong = (stage.count(name) for name in ("orders", "effects", "mismatches"))
    _observe(
        f"{orders} orders committed, {effects} effects at the receiver, {wrong} missing or doubled "
        f"(its inbox absorbed {repeats} repeated requests)",
        orders == effects and not wrong,
    )


def _observe(what: str, as_promised: bool) -> None:
    if not as_promised:
        raise OutboxError(f"the demo saw something wrong: {what}")
    click.echo(f"   {click.style('✓', fg='green')} {what}")
