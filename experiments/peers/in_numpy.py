"""The classical estimators and the channel generator in batched single-precision NumPy.

Each takes observations at unit power with one number of pilots, and returns flat fields.
"""

from typing import Any

import numpy as np

from fas_jax import Modes, Observation
from fas_jax.channel.dictionary import wave_dictionary
from fas_jax.estimators.sparse import SWAP_GAIN


def _adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().mT


def _power(values: np.ndarray) -> np.ndarray:
    return values.real**2 + values.imag**2


def _times_real(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    real, imag = np.stack([rows.real, rows.imag]) @ matrix
    return real + 1j * imag


def _probed(seen: Any) -> tuple[np.ndarray, np.ndarray]:
    count = len(seen.mask)
    return np.nonzero(seen.mask.reshape(count, -1))[1].reshape(count, -1), seen.pilots[seen.mask].reshape(count, -1)


def _loaded(matrices: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    np.einsum("bii->bi", matrices)[...] += diagonal
    return matrices


class Linear:
    """`gp_st`, or with no temporal coefficient `lmmse`. What does not depend on the sample is made once."""

    def __init__(self, modes: Modes, coefficient: float = 0.0, history_noise: float = 0.01) -> None:
        self.basis, powers = np.asarray(modes.basis), np.asarray(modes.powers)
        kept = coefficient * powers / (powers + history_noise)
        self.filter = self.basis * kept if coefficient else None
        self.covariance = (self.basis * powers * (1 - coefficient * kept)) @ self.basis.T

    def __call__(self, seen: Any) -> np.ndarray:
        ports, residual = _probed(seen)
        mean: Any = 0
        if self.filter is not None:
            mean = _times_real(_times_real(seen.history.reshape(len(ports), -1), self.filter), self.basis.T)
            residual = residual - np.take_along_axis(mean, ports, axis=1)
        system = _loaded(self.covariance[ports[:, :, None], ports[:, None]], seen.noise_var[:, None])
        solved = np.linalg.solve(system, residual.view(np.float32).reshape(*ports.shape, 2))
        weights = np.zeros((len(ports), len(self.basis)), np.complex64)
        np.put_along_axis(weights, ports, solved.view(np.complex64)[..., 0], axis=1)
        return mean + _times_real(weights, self.covariance)


class Sparse:
    """`sbl` and `omp`, with the settings of a library estimator."""

    def __init__(self, estimator: Any) -> None:
        self.settings = estimator
        self.atoms = np.asarray(wave_dictionary(estimator.aperture, estimator.oversampling).dense())

    def sbl(self, seen: Observation) -> np.ndarray:
        ports, pilots = _probed(seen)
        atoms, noise = self.atoms[ports], np.asarray(seen.noise_var)[:, None]
        adjoint, powers = _adjoint(atoms), np.full((len(ports), 1, atoms.shape[2]), 1 / atoms.shape[2], np.float32)
        for _ in range(self.settings.rounds):
            weighted = np.linalg.inv(_loaded((atoms * powers) @ adjoint, noise)) @ atoms
            expected = np.einsum("bgp,bpg->bg", adjoint, weighted).real[:, None]
            powers = powers * (_power(pilots.conj()[:, None] @ weighted) / expected) ** self.settings.pace
        solved = np.linalg.solve(_loaded((atoms * powers) @ adjoint, noise), pilots[..., None])
        return (powers[:, 0] * (adjoint @ solved)[..., 0]) @ self.atoms.T

    def omp(self, seen: Observation) -> np.ndarray:
        ports, all_pilots = _probed(seen)
        all_atoms, (count, slots), settings = self.atoms[ports], ports.shape, self.settings
        size, noise = min(settings.max_atoms, slots), np.asarray(seen.noise_var)
        support, found = np.zeros((count, size), int), np.zeros((count, size), np.complex64)
        chosen, swaps, active = np.zeros(count, int), np.zeros(count, int), np.arange(count)
        while active.size:  # samples that are done drop out, and the support is only as wide as it must be
            width = max(chosen[active].max(), 1)
            atoms, pilots, own = all_atoms[active], all_pilots[active, :, None], support[active, :width]
            used, penalty = np.arange(width) < chosen[active, None], settings.ridge * noise[active, None]
            design = np.take_along_axis(atoms, own[:, None], axis=2) * used[:, None]
            inverse = np.linalg.inv(_loaded(_adjoint(design) @ design, penalty))
            gains = inverse @ (_adjoint(design) @ pilots)
            residual, overlaps = pilots - design @ gains, _adjoint(design) @ atoms
            found[active, :width] = gains[..., 0]
            match, standing_in = (_adjoint(residual) @ atoms).conj(), inverse @ overlaps
            free = np.ones(match.shape, bool)
            free[np.nonzero(used)[0], 0, own[used]] = False
            outside = slots + penalty[..., None] - np.sum((overlaps.conj() * standing_in).real, axis=1, keepdims=True)
            leverage = np.einsum("bii->bi", inverse).real[..., None]
            profit = _power(match + standing_in.conj() * (gains / leverage)) / (
                outside + _power(standing_in) / leverage
            )
            profit = ((profit - _power(gains) / leverage) * (used[..., None] & free)).reshape(len(active), -1)
            leaving, entering = np.divmod(profit.argmax(axis=1), atoms.shape[2])
            misfit = _power(residual).sum((1, 2))
            going = misfit > settings.stop * noise[active] * slots
            cost = misfit + penalty[:, 0] * _power(gains).sum((1, 2))
            swap = going & (profit.max(axis=1) > SWAP_GAIN * cost) & (swaps[active] < settings.max_swaps)
            add = going & ~swap & (chosen[active] < size)
            support[active[swap], leaving[swap]] = entering[swap]
            support[active[add], chosen[active[add]]] = (_power(match) * free)[add, 0].argmax(axis=1)
            swaps[active], chosen[active], active = swaps[active] + swap, chosen[active] + add, active[swap | add]
        gains = np.zeros((count, self.atoms.shape[1]), np.complex64)
        np.add.at(gains, (np.arange(count)[:, None], support), found)
        return gains @ self.atoms.T


def draw_channels(
    rng: np.random.Generator, factor: np.ndarray, count: int, correlation: float, noise: float
) -> np.ndarray:
    """Gaussian fields and their noisy histories, as [2, count, ports]."""
    normals = rng.standard_normal((2, 2 * count, factor.shape[1]), np.float32)
    normals[1] = correlation * normals[0] + (1 - correlation**2) ** 0.5 * normals[1]
    parts = normals @ (factor.T * 0.5**0.5)
    parts[1] += (noise / 2) ** 0.5 * rng.standard_normal(parts[1].shape, np.float32)
    return parts[:, :count] + 1j * parts[:, count:]
