"""Wall-clock timing, after warm-up and with results awaited."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


def time_calls(calls: Mapping[str, Callable[[], Any]], seconds: float = 0.5, least: int = 5) -> dict[str, float]:
    """The median seconds of each call, over at least `least` rounds and about `seconds` for each call.

    The calls take turns, so that a change in the machine's load falls on all of them alike.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        jax.block_until_ready(call())
    end, rounds = time.perf_counter() + seconds * len(calls), 0
    while rounds < least or time.perf_counter() < end:
        rounds += 1
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(values)) for name, values in times.items()}
