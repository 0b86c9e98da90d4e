"""The training run: steps, validation, checkpoints and the files that it leaves."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm.auto import tqdm

from fas_jax.aperture import Aperture
from fas_jax.channel.simulate import DrawChannel, Scenario, simulate
from fas_jax.channel.simulate import draw_channel as draw_simulated
from fas_jax.diffusion.denoiser import Denoiser, init_denoiser
from fas_jax.diffusion.guidance import Guidance
from fas_jax.diffusion.model import MODEL_FILE, Model
from fas_jax.errors import InputError, check_count
from fas_jax.estimators.diffusion import Diffusion
from fas_jax.estimators.linear import Bound
from fas_jax.io.output import PathLike, atomic, run_folder
from fas_jax.metrics import nmse
from fas_jax.streams import Stream
from fas_jax.training.checkpoints import open_checkpoints
from fas_jax.training.data import draw_any_channel
from fas_jax.training.step import Recipe, initial_state, train_step

VALIDATION_TRIALS = 128
CURVE_COLUMNS = ["step", "loss", "nmse_db", "bound_db"]


@functools.partial(jax.jit, static_argnums=2)
def _validate(key: PRNGKeyArray, denoiser: Denoiser, draw: DrawChannel | None) -> Float[Array, "2"]:
    """NMSE in dB on the paper setting: of the network's posterior mean, and of the bound if there is one."""
    aperture, scenario = denoiser.aperture, Scenario()
    # Only the compact network is right at the noisiest level; the others need a path and the pilots.
    guidance = Guidance(temperature=0, fusion=float(denoiser.network == "unconditional"))
    steps = 1 if denoiser.network == "compact" else 4
    guidance = guidance.replace(start=1 if steps == 1 else 0.5)
    estimators = [Diffusion(aperture, denoiser, guidance, steps), Bound(aperture, scenario)]

    def errors(key: PRNGKeyArray) -> Array:
        field, observation = simulate(key, aperture, scenario, draw or draw_simulated)
        scores = jnp.stack([nmse(estimator(key, observation).field, field) for estimator in estimators])
        return scores if draw is None else scores.at[1].set(jnp.nan)

    keys = jax.random.split(key, VALIDATION_TRIALS)
    return 10 * jnp.log10(jnp.mean(jax.lax.map(errors, keys, batch_size=16), axis=0))


def _write_outputs(folder: Path, model: Model, curve: np.ndarray) -> None:
    with atomic(folder / MODEL_FILE) as scratch:
        scratch.write_bytes(model.to_bytes())
    table = pd.DataFrame(curve[1:], columns=CURVE_COLUMNS).astype({"step": int})
    with atomic(folder / "curve.csv") as scratch:
        table.to_csv(scratch, index=False, float_format="%.4f")


def train(
    aperture: Aperture,
    output: PathLike,
    *,
    draw_channel: DrawChannel | None = None,
    checkpoint_every: int = 1000,
    **recipe_fields: Any,
) -> Model:
    """Train a denoiser, and leave its model file, learning curve and checkpoints in the folder `output`.

    Other keywords are the fields of `Recipe`. `draw_channel(key, aperture, scenario) -> (field, history)`
    replaces the library's mix of channels; it should have unit mean power. Called again after an
    interruption, this goes on from the last checkpoint and ends with the same weights.
    """
    recipe = Recipe(**recipe_fields)
    check_count("checkpoint_every", checkpoint_every)
    draw = draw_channel or draw_any_channel
    training = {**dataclasses.asdict(recipe), "channels": getattr(draw, "__name__", type(draw).__name__)}
    settings = {"command": "train", "aperture": str(aperture), **training}
    step_key, validation_key = Stream.TRAINING.key(recipe.seed), Stream.VALIDATION.key(recipe.seed)

    with run_folder(output, settings) as folder, open_checkpoints(folder / "checkpoints") as checkpoints:
        denoiser = init_denoiser(Stream.WEIGHTS.key(recipe.seed), aperture, recipe.network, recipe.width)
        # Orbax refuses an empty array, so the curve starts with a row that is never shown.
        state, curve = checkpoints.restore((initial_state(denoiser, recipe), np.zeros((1, len(CURVE_COLUMNS)))))
        losses, first = [], int(state.step)
        with tqdm(total=recipe.steps, initial=first, desc="train", unit="step", disable=None) as bar:
            for step in range(first + 1, recipe.steps + 1):
                state, loss = train_step(state, step_key, recipe, draw)
                losses.append(float(loss))
                if not np.isfinite(losses[-1]):
                    raise InputError(
                        f"the loss is not finite at step {step}, so training stopped and kept its earlier "
                        "checkpoints; check the channels, or lower --learning_rate in a new --output"
                    )
                bar.update()
                if step % checkpoint_every and step < recipe.steps:
                    continue
                averaged = state.denoiser.replace(weights=state.average)
                row = [step, np.mean(losses), *_validate(validation_key, averaged, draw_channel).tolist()]
                curve, losses = np.vstack([curve, row]), []
                checkpoints.save(step, (state, curve))
                _write_outputs(folder, Model(averaged, {}, training), curve)
                bound = "" if np.isnan(row[3]) else f" (bound {row[3]:.2f} dB)"
                bar.write(f"step {step}: loss {row[1]:.4f}, validation NMSE {row[2]:.2f} dB{bound}")
        model = Model(state.denoiser.replace(weights=state.average), {}, training)
        _write_outputs(folder, model, curve)
        return model
