"""Sparse recovery from the pilots alone, over a dictionary of plane waves: `omp` and `sbl`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Int, PRNGKeyArray

from fas_jax.channel.dictionary import wave_dictionary
from fas_jax.errors import check_count, check_range
from fas_jax.estimators.base import Estimator
from fas_jax.gaussian.core import Probes, gather, linear_model, with_noise
from fas_jax.gaussian.noise import pilot_noise
from fas_jax.gaussian.spectrum import fit_spectrum
from fas_jax.numerics import TINY, adjoint, matmul, power
from fas_jax.observation import Estimate, Observation
from fas_jax.pytree import Scalar, number, static

SWAP_GAIN = 0.05


class SparseRecovery(Estimator):
    """An estimator that finds the gains of plane waves, `oversampling` of them to a beamwidth."""

    oversampling: float = static(default=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("oversampling", self.oversampling, 0.5, 16)

    @property
    def reads_history(self) -> bool:
        return False

    def gains(
        self,
        atoms: Complex[Array, "slots atoms"],
        pilots: Complex[Array, " slots"],
        noise: Array,
        probes: Probes,
    ) -> Complex[Array, " atoms"]:
        """Each atom's gain. Subclasses define it."""
        raise NotImplementedError

    def estimate(self, key: PRNGKeyArray, observation: Observation) -> Estimate:
        dictionary = wave_dictionary(self.aperture, self.oversampling)
        probes = gather(observation.mask, self.max_pilots)
        noise = pilot_noise(observation, self.aperture, self.max_pilots)
        pilots = jnp.where(probes.live, probes.take(observation.pilots), 0)
        return Estimate(dictionary.synthesise(self.gains(dictionary.at(probes.ports), pilots, noise, probes)))


class _Support(NamedTuple):
    atoms: Int[Array, " most"]  # the first `size` are in use
    size: Int[Array, ""]
    swaps: Int[Array, ""]
    done: Bool[Array, ""]


class MatchingPursuit(SparseRecovery):
    """Orthogonal matching pursuit: add the atom that best matches the residual, and fit all again.

    Neighbouring atoms are so alike that the textbook method (`max_swaps=0, ridge=0`) often picks one
    beside the true atom, and gives pairs of them huge gains of opposite sign.

    Attributes:
        max_atoms: the most atoms chosen.
        max_swaps: how often a chosen atom may be exchanged, when that cuts the misfit by a share `SWAP_GAIN`.
        stop: it stops when the residual has this many times the noise's energy.
        ridge: the fit's penalty on the gains, in units of the noise.
    """

    max_atoms: int = static(default=32)
    max_swaps: int = static(default=16)
    stop: Scalar = number(default=1.0, low=0)
    ridge: Scalar = number(default=100.0, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_atoms", self.max_atoms)
        check_count("max_swaps", self.max_swaps, least=0)

    @property
    def max_passes(self) -> int:
        """The most passes that its loop can make."""
        return min(self.max_atoms, self.max_pilots or self.aperture.ports) + self.max_swaps + 1

    def gains(self, atoms: Array, pilots: Array, noise: Array, probes: Probes) -> Array:
        atoms = jnp.where(probes.live[:, None], atoms, 0)
        total = jnp.sum(probes.live)
        # Both floors keep float32 rounding from passing for signal when the pilots are clean.
        penalty = jnp.maximum(self.ridge * noise, 1e-5 * total + TINY)
        target = jnp.maximum(self.stop * noise, 1e-6) * total
        support = self._choose(*jax.lax.stop_gradient((atoms, pilots, penalty, target)), total)
        design = atoms[:, support.atoms] * (jnp.arange(len(support.atoms)) < support.size)
        fit = linear_model(design, penalty, probes.live).coefficients(pilots[:, None])
        return jnp.zeros(atoms.shape[1], atoms.dtype).at[support.atoms].add(fit[:, 0])

    def _choose(self, atoms: Array, pilots: Array, penalty: Array, target: Array, total: Array) -> _Support:
        size = min(self.max_atoms, *atoms.shape)

        def improve(support: _Support) -> _Support:
            used = jnp.arange(size) < support.size
            design = atoms[:, support.atoms] * used
            whitener = with_noise(matmul(adjoint(design), design), penalty, used).whitener
            basis = matmul(whitener, adjoint(design))
            gains = matmul(adjoint(whitener), matmul(basis, pilots))
            residual = pilots - matmul(design, gains)
            match = matmul(residual.conj(), atoms).conj()
            free = ~jnp.any((support.atoms[:, None] == jnp.arange(len(match))) & used[:, None], axis=0)

            # What each free atom would explain in place of each chosen one, less what that one explains.
            inside = matmul(basis, atoms)
            outside = jnp.maximum(total + penalty - jnp.sum(power(inside), axis=0), penalty)
            leverage = jnp.sum(power(whitener), axis=0)[:, None]
            standing_in = matmul(adjoint(whitener), inside)
            profit = power(match + standing_in.conj() * gains[:, None] / leverage)
            profit = profit / (outside + power(standing_in) / leverage) - power(gains[:, None]) / leverage
            profit = jnp.where(used[:, None] & free, profit, 0)
            leaving, entering = jnp.divmod(jnp.argmax(profit), len(match))

            misfit = jnp.sum(power(residual))
            cost = misfit + penalty * jnp.sum(power(gains))
            swap = (jnp.max(profit) > SWAP_GAIN * cost) & (support.swaps < self.max_swaps) & (misfit > target)
            add = ~swap & (misfit > target) & (support.size < jnp.minimum(size, total))
            slot = jnp.where(swap, leaving, support.size)
            atom = jnp.where(swap, entering, jnp.argmax(jnp.where(free, power(match), -1)))
            chosen = jnp.where((jnp.arange(size) == slot) & (swap | add), atom, support.atoms).astype(jnp.int32)
            return _Support(chosen, support.size + add, support.swaps + swap, ~(swap | add))

        zero = jnp.zeros((), jnp.int32)
        start = _Support(jnp.zeros(size, jnp.int32), zero, zero, jnp.zeros((), bool))
        return jax.lax.while_loop(lambda support: ~support.done, improve, start)


class SparseBayes(SparseRecovery):
    """Sparse Bayesian learning from a flat spectrum. See `fit_spectrum` for `rounds` and `pace`."""

    rounds: int = static(default=8)
    pace: Scalar = number(default=0.35, low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("rounds", self.rounds, least=0)

    def gains(self, atoms: Array, pilots: Array, noise: Array, probes: Probes) -> Array:
        flat = jnp.full(atoms.shape[1], 1 / atoms.shape[1], jnp.float32)
        return fit_spectrum(atoms, pilots, noise, flat, self.rounds, self.pace, probes.live)[1]
