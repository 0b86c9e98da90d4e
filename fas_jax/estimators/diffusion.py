"""The paper's estimator and its relatives: each is a denoiser and a set of guidance values."""

from typing import Any, Self

from jaxtyping import PRNGKeyArray

from fas_jax.diffusion.denoiser import Denoiser
from fas_jax.diffusion.guidance import Guidance
from fas_jax.diffusion.sampler import sample
from fas_jax.errors import InputError, check_choice, check_count
from fas_jax.estimators.base import Estimator
from fas_jax.observation import Estimate, Observation
from fas_jax.pytree import static


class Diffusion(Estimator):
    """Guided DDIM over a trained network. `replace` takes the fields of `Guidance` too."""

    denoiser: Denoiser
    guidance: Guidance
    steps: int = static(default=25)
    samples: int = static(default=1)
    use_history: bool = static(default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("samples", self.samples)
        if self.denoiser.aperture != self.aperture:
            raise InputError(
                f"the model was trained for {self.denoiser.aperture}, not {self.aperture}; make one with "
                f"'fas-jax train {self.aperture.flags} --network={self.denoiser.network} --output=MODEL'"
            )

    @property
    def reads_history(self) -> bool:
        return self.use_history

    def replace(self, **changes: Any) -> Self:
        for name in changes:
            check_choice("option", name, [*vars(self.guidance), *vars(self)])
        steering = {name: changes.pop(name) for name in vars(self.guidance) if name in changes}
        return super().replace(guidance=changes.pop("guidance", self.guidance).replace(**steering), **changes)

    def estimate(self, key: PRNGKeyArray, observation: Observation) -> Estimate:
        denoiser = self.denoiser.replace(max_pilots=self.max_pilots)
        return Estimate(sample(key, denoiser, observation, self.guidance, steps=self.steps, samples=self.samples))
