"""An endpoint with little capacity, and more work for it than it can take."""

import math
import statistics
import time
from contextlib import ExitStack, contextmanager

from benchmarks.rig import wait_until

DELIVERED = "select count(*) from outbox.attempt_log where error_code is null"
TIMED_OUT = "select count(*) from outbox.attempt_log where error_code = 'WEBHOOK_TIMEOUT'"
SAMPLES_A_SECOND = 10


@contextmanager
def overloaded(rig, path, workers, work_seconds, seconds, relays=1):
    """Gives the time of the first request. The backlog comes once every relay is up."""
    rig.ask(f"/reset?workers={workers}&seconds={work_seconds}")
    rig.subscribe(path)
    with ExitStack() as stack:
        children = [stack.enter_context(rig.relay()) for _ in range(relays)]
        wait_until(lambda: rig.value("select count(*) from outbox.live_relays") == relays, 30)
        rig.fill(round(workers / work_seconds * seconds) + 5000)
        wait_until(lambda: rig.ask()["events"], 30)
        yield rig.ask()["first"]
        for child in children:
            rig.check_running(child)


def capacity_used(rig, started, workers, work_seconds, seconds):
    """Waits out the run. Only deliveries that the relay has recorded count."""
    # Half a round more, so that the answers of the last whole round are recorded.
    time.sleep(max(0, started + seconds + work_seconds / 2 - time.time()))
    rounds = (time.time() - started) // work_seconds
    return rig.value(DELIVERED) / (workers * rounds) * 100


def queueing(rig):
    load = {"workers": 2, "work_seconds": 1, "seconds": rig.scaled_seconds(40)}
    with overloaded(rig, "/queueing", **load) as started:
        used = capacity_used(rig, started, **load)
        return {"% of capacity": used, "time-outs": rig.value(TIMED_OUT)}


def refusing(rig, relays):
    load = {"workers": 8, "work_seconds": 0.1, "seconds": rig.scaled_seconds(30)}
    with overloaded(rig, "/refusing", **load, relays=relays) as started:
        used, tally = capacity_used(rig, started, **load), rig.ask()
        return {
            "% of capacity": used,
            "% refused": tally["refused"] / tally["events"] * 100,
            "inside a wait": tally["inside_wait"],
        }


def halving(rig):
    """A time of `inf` means that the relay had not followed by the end of that phase."""
    workers, work_seconds, phase = 40, 0.1, rig.scaled_seconds(18)
    half = workers // 2

    def is_short(second):  # so an answer takes at most twice its unloaded time
        return statistics.mean(tally["queued"] for _, tally in second) <= half

    def is_nearly_full(second):
        (began, first), (ended, last) = second[0], second[-1]
        return (last["served"] - first["served"]) / (ended - began) >= 0.9 * workers / work_seconds

    with overloaded(rig, "/queueing", workers, work_seconds, 3 * phase):
        time.sleep(phase)
        halved, restored = watch_resized(rig, half, phase), watch_resized(rig, workers, phase)
        return {
            "s to a short queue": first_second(halved, is_short),
            "s to 90% again": first_second(restored, is_nearly_full),
            "dead letters": rig.value("select count(*) from outbox.dead"),
        }


def watch_resized(rig, workers, seconds):
    """The receiver's tallies, each with the seconds since the change."""
    rig.ask(f"/resize?workers={workers}")
    started, samples = time.monotonic(), []
    while (elapsed := time.monotonic() - started) < seconds:
        samples.append((elapsed, rig.ask()))
        time.sleep(1 / SAMPLES_A_SECOND)
    return samples


def first_second(samples, condition):
    """When the first whole second that meets the condition began."""
    for place in range(len(samples) - SAMPLES_A_SECOND):
        if condition(samples[place : place + SAMPLES_A_SECOND + 1]):
            return samples[place][0]
    return math.inf
