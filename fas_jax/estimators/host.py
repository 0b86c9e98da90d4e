"""Estimators written in NumPy, PyTorch or anything else that runs on the host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fas_jax.observation import Estimate, Observation


def on_host(function: Callable[[Observation], Any]) -> Callable[[PRNGKeyArray, Observation], Estimate]:
    """Make an estimator of `function(observation) -> field`, which gets one sample as NumPy arrays.

    It works under `jit` and `vmap`, one sample at a time, but has no gradient.
    """

    def call(observation: Observation) -> np.ndarray:
        field = function(jax.tree.map(np.array, observation))
        return np.asarray(field, np.complex64).reshape(observation.mask.shape)

    def estimator(key: PRNGKeyArray, observation: Observation) -> Estimate:
        field = jax.ShapeDtypeStruct(observation.mask.shape, np.complex64)
        return Estimate(jax.pure_callback(call, field, observation, vmap_method="sequential"))

    return jax.tree_util.Partial(estimator)
