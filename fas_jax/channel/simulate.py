"""One trial: a channel, its stale history and the pilots."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float, PRNGKeyArray

from fas_jax.aperture import Aperture
from fas_jax.channel.aging import decorrelate, rho_to_travel
from fas_jax.channel.correlation import KERNELS, gaussian_field
from fas_jax.channel.patterns import probing_mask
from fas_jax.channel.waves import plane_waves, random_paths
from fas_jax.errors import check_choice
from fas_jax.numerics import complex_normal, from_db
from fas_jax.observation import Observation
from fas_jax.pytree import Node, Scalar, number, static

Field = Complex[Array, "rows cols"]
CHANNELS = (*KERNELS, "waves")


class Scenario(Node):
    """The conditions of a trial, on a channel of unit mean power. The defaults are the paper setting.

    Attributes:
        budget: the share of ports probed.
        snr_db: the SNR of one pilot.
        rho: the correlation between consecutive slots. Plane waves move at the speed that Jakes's law gives.
        age: the history's age in slots.
        alpha: the history's correlation with the channel as it then was, before noise.
        history_snr_db: the SNR of each port of the history.
        channel: "j0", "sinc" or "waves".
        pattern: how the probed ports are laid out.
    """

    budget: Scalar = number(default=0.1, low=0, high=1, hint=" (it is a share of the ports: 20% is 0.2)")
    snr_db: Scalar = number(default=15.0, low=-100)
    rho: Scalar = number(default=0.9, low=0, high=1)
    age: Scalar = number(default=1, low=0, high=1e6)
    alpha: Scalar = number(default=0.95, low=0, high=1)
    history_snr_db: Scalar = number(default=20.0, low=-100)
    channel: str = static(default="j0")
    pattern: str = static(default="random")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("channel", self.channel, CHANNELS)

    @property
    def noise_var(self) -> Float[Array, ""]:
        """The power of one pilot's noise."""
        return from_db(-self.snr_db)

    @property
    def correlation(self) -> Float[Array, ""]:
        """A Gaussian channel's correlation with its history, before noise."""
        return self.alpha * jnp.power(self.rho, self.age)


DrawChannel = Callable[[PRNGKeyArray, Aperture, Scenario], tuple[Field, Field]]


def add_noise(key: PRNGKeyArray, field: Field, noise_var: Scalar) -> Field:
    """`field` plus white noise of power `noise_var` at each port."""
    return field + jnp.sqrt(noise_var) * complex_normal(key, field.shape)


def draw_channel(key: PRNGKeyArray, aperture: Aperture, scenario: Scenario) -> tuple[Field, Field]:
    """Draw the present field and its noisy history."""
    field_key, fresh_key, noise_key = jax.random.split(key, 3)
    if scenario.channel == "waves":
        gains, directions, heading = random_paths(field_key)
        field = plane_waves(aperture, gains, directions)
        fresh = jnp.abs(gains) * complex_normal(fresh_key, gains.shape)
        offset = -scenario.age * rho_to_travel(scenario.rho) * heading
        past = plane_waves(aperture, decorrelate(gains, fresh, scenario.alpha), directions, offset)
    else:
        # Aging and the history's own perturbation add fields of one covariance, so one draw serves both.
        field = gaussian_field(field_key, aperture, scenario.channel)
        past = decorrelate(field, gaussian_field(fresh_key, aperture, scenario.channel), scenario.correlation)
    return field, add_noise(noise_key, past, from_db(-scenario.history_snr_db))


def observe(
    key: PRNGKeyArray,
    field: Field,
    mask: Bool[Array, "rows cols"],
    noise_var: Scalar,
    history: Field | None = None,
) -> Observation:
    """Probe `field` at the ports of `mask`, with noise of power `noise_var` in the field's own units."""
    exact = Observation(field, mask, history, noise_var)
    return exact.replace(pilots=jnp.where(exact.mask, add_noise(key, exact.pilots, noise_var), 0))


def simulate(
    key: PRNGKeyArray, aperture: Aperture, scenario: Scenario, draw_channel: DrawChannel = draw_channel
) -> tuple[Field, Observation]:
    """Draw one trial: the true field, and what the receiver sees of it."""
    channel_key, mask_key, noise_key = jax.random.split(key, 3)
    field, history = draw_channel(channel_key, aperture, scenario)
    mask = probing_mask(mask_key, aperture, scenario.budget, scenario.pattern)
    return field, observe(noise_key, field, mask, scenario.noise_var, history)
