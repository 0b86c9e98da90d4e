"""The yardstick that probes nothing."""

from jaxtyping import PRNGKeyArray

from fas_jax.estimators.base import Estimator
from fas_jax.observation import Estimate, Observation


class Stale(Estimator):
    """The history as it is."""

    def estimate(self, key: PRNGKeyArray, observation: Observation) -> Estimate:
        return Estimate(observation.dense_history)
