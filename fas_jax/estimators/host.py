"""Estimators written in NumPy, PyTorch or anything else that runs on the host."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fas_jax.observation import Estimate, Observation


def on_host(function: Callable[[Observation], Any]) -> Callable[[PRNGKeyArray, Observation], Estimate]:
    """Make an estimator of `function(observation) -> field`, which gets one sample as [rows, cols] NumPy arrays.

    It works under `jit` and `vmap`, one sample at a time, but has no gradient.
    """
    turn = threading.Lock()  # each device calls from a thread of its own

    def call(observation: Observation) -> np.ndarray:
        with turn:
            field = function(jax.tree.map(np.array, observation))
            return np.array(np.asarray(field), np.complex64).reshape(observation.mask.shape)

    def estimator(key: PRNGKeyArray, observation: Observation) -> Estimate:
        field = jax.ShapeDtypeStruct(observation.mask.shape, np.complex64)
        return Estimate(jax.pure_callback(call, field, observation, vmap_method="sequential"))

    return jax.tree_util.Partial(estimator)
