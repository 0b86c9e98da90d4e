"""Your own estimator beside ours. From a shell: fas-jax sweep --estimators=lmmse,examples.own_estimator:make"""

from typing import Any

import numpy as np

import fas_jax as fas


def make(aperture: fas.Aperture, training_sequences: np.ndarray) -> Any:
    """Interpolation with the training data's covariance, in NumPy."""
    snapshots = training_sequences.reshape(-1, aperture.ports)
    covariance = snapshots.T @ snapshots.conj() / len(snapshots)

    def estimate(observation: fas.Observation) -> np.ndarray:
        probed = observation.mask.ravel()
        at_pilots = covariance[probed][:, probed] + np.diag(np.full(probed.sum(), observation.noise_var))
        return covariance[:, probed] @ np.linalg.solve(at_pilots, observation.pilots[observation.mask])

    return fas.on_host(estimate)


if __name__ == "__main__":
    table = fas.sweep({"mine": make, "lmmse": "lmmse"}, pilots=[13, 26], trials=64)
    print(table[["estimator", "pilots", "nmse_db", "rate"]])
