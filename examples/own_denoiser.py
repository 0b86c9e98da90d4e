"""Your own denoiser in the paper's sampler, and guidance tuned for it by jax.grad."""

import jax
import optax

import fas_jax as fas

aperture, schedule = fas.Aperture((8, 8), (1.5, 1.5)), fas.linear_schedule()
modes = fas.spatial_modes(aperture, "j0")


def wiener(x: jax.Array, level: jax.Array, observation: fas.Observation) -> jax.Array:
    """The noise in x, if the field is Gaussian with the J0 covariance."""
    signal, noise = schedule.amplitudes(level)
    gains = signal * modes.powers / (signal**2 * modes.powers + noise**2)
    return (x - signal * modes.synthesise(gains * modes.analyse(x)).reshape(x.shape)) / noise


def error(logits: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    guidance = fas.Guidance(**jax.tree.map(jax.nn.sigmoid, logits), start=0.3)

    def trial(key: jax.Array) -> jax.Array:
        channel_key, sampler_key = jax.random.split(key)
        field, observation = fas.simulate(channel_key, aperture, fas.Scenario(budget=0.2))
        return fas.nmse(fas.sample(sampler_key, wiener, observation, guidance, steps=10, schedule=schedule), field)

    return jax.vmap(trial)(jax.random.split(key, 32)).mean()


logits = {"fusion": jax.numpy.float32(-1), "temporal_weight": jax.numpy.float32(-3)}
optimizer, error_and_gradient = optax.adam(0.3), jax.jit(jax.value_and_grad(error))
state, errors = optimizer.init(logits), []
for step in range(30):
    value, gradient = error_and_gradient(logits, jax.random.key(step))
    updates, state = optimizer.update(gradient, state)
    logits = optax.apply_updates(logits, updates)
    errors.append(float(value))
print(f"NMSE {errors[0]:.2f} -> {errors[-1]:.2f} with", jax.tree.map(lambda x: float(jax.nn.sigmoid(x)), logits))
