"""The sampler inside your own jit, vmap and scan: receivers that each feed their last estimate back."""

import jax

import fas_jax as fas

aperture, scenario = fas.Aperture(), fas.Scenario(rho=0.95)
dcp = fas.make_estimator("dcp_mean", aperture)


@jax.jit
def errors_over_time(denoiser: fas.Denoiser, keys: jax.Array) -> jax.Array:
    def receiver(key: jax.Array) -> jax.Array:
        def slot(history: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            key, field = inputs
            mask_key, noise_key, sampler_key = jax.random.split(key, 3)
            mask = fas.probing_mask(mask_key, aperture, scenario.budget)
            observation = fas.observe(noise_key, field, mask, scenario.noise_var, history)
            estimate = fas.sample(sampler_key, denoiser, observation, dcp.guidance, steps=1)
            return estimate, fas.nmse(estimate, field)

        channel_key, key = jax.random.split(key)
        fields = fas.draw_sequence(channel_key, aperture, scenario, slots=5)
        return jax.lax.scan(slot, jax.numpy.zeros_like(fields[0]), (jax.random.split(key, 5), fields))[1]

    return jax.vmap(receiver)(keys).mean(axis=0)


# The weights go in as an argument: a closure would bake them into the compiled program.
errors = errors_over_time(dcp.denoiser, jax.random.split(jax.random.key(0), 8))
print("NMSE by slot:", errors)
