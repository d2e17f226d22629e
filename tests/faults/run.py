"""The fault run: `python -m tests.faults.run --events 200000 --faults 100`.

The seed fixes the faults and the dice. Timing is the machine's, so no two runs are the same.
"""

import argparse
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack

import psycopg

from tests.faults.actors.brokers import consume
from tests.faults.checker import check, copy_effects
from tests.faults.faults import BROKER_FAULTS, FAULTS
from tests.faults.sabotage import SABOTAGE
from tests.faults.stage import Stage

_EVERY_FAULT = FAULTS | BROKER_FAULTS


def fault_run(events, faults, seed=1, sabotage=None, kinds=None, brokers=(), is_light=False):
    """A light run has only one of the handlers."""
    started, pick = time.monotonic(), random.Random(seed)
    kinds = kinds or [*FAULTS, *(BROKER_FAULTS if brokers else ())]
    plan = (list(kinds) * faults)[:faults]
    pick.shuffle(plan)
    with ExitStack() as stack:
        stage = Stage(stack, seed, sabotage, brokers, is_light)
        _play(stage, plan, events, pick)
        with psycopg.connect(stage.receivers_postgres.url, autocommit=True) as conn:
            repeats = {name: consume(name, broker, conn) for name, broker in stage.brokers.items()}
            copy_effects(conn, stage.outbox.db)
        return {
            "wrong": _count_wrongs(stage),
            "repairs": dict(stage.relays.repairs()),
            "events": stage.outbox.count("produced"),
            "events taken back by failovers": len(stage.taken_back),
            "effects": stage.outbox.count("effects"),
            "requests": sum(receiver.requests for receiver in stage.receivers),
            "largest batch": stage.gathering_receiver.largest_batch,
            "repeats in brokers": repeats,
            "faults": dict(Counter(plan)),
            "seconds": round(time.monotonic() - started),
        }


def _play(stage, plan, events, pick):
    share = events // len(plan)
    with stage.producers as producers:
        for step, fault in enumerate(plan, 1):
            # Each fault strikes while its share of the events is being produced and delivered.
            producers.quota = events * step // len(plan)
            stage.wait_for_effects(share // 4)
            _EVERY_FAULT[fault](stage, pick)
            stage.wait_until(lambda: producers.committed >= producers.quota)
        stage.wait_for_effects(share // 4)
    stage.wait_until(stage.outbox.is_idle)


def _count_wrongs(stage):
    outbox = stage.outbox
    return check(outbox.db, stage.consumers, stage.taken_back) | {
        "stale terms": sum(receiver.on_stale_terms for receiver in stage.receivers),
        "broken invariants": len(outbox.violations()) + stage.relays.repairs().total(),
        "dead letters": outbox.count("outbox.dead"),
        "relay crashes": stage.relays.crashes(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", choices=SABOTAGE)
    parser.add_argument("--kinds", nargs="+", choices=_EVERY_FAULT, help="of fault")
    parser.add_argument(
        "--brokers", nargs="+", choices=("kafka", "rabbitmq", "nats", "redis"), default=()
    )
    report = fault_run(**vars(parser.parse_args()))
    for name, value in report.items():
        print(f"{name}: {value}")
    sys.exit(any(report["wrong"].values()))
