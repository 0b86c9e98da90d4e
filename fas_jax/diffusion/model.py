"""The model file: one msgpack with a network's weights, geometry and tuned sampler settings."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from fas_jax.aperture import Aperture
from fas_jax.diffusion.denoiser import Denoiser, init_denoiser
from fas_jax.errors import InputError

FORMAT_VERSION = 1
MODEL_FILE = "model.msgpack"
SHIPPED = ("dcp", "unconditional")
_SHIPPED_FOLDER = Path(__file__).parents[1] / "weights"


class Model(NamedTuple):
    """A trained network, the guidance settings tuned for it by estimator name, and how it was trained."""

    denoiser: Denoiser
    guidance: dict[str, dict[str, float]]
    training: dict[str, Any]

    def to_bytes(self) -> bytes:
        """The content of a model file."""
        denoiser = self.denoiser
        content = {
            "format": FORMAT_VERSION,
            "shape": list(denoiser.aperture.shape),
            "size": list(denoiser.aperture.size),
            "network": denoiser.network,
            "width": denoiser.width,
            "weights": serialization.to_state_dict(jax.device_get(denoiser.weights)),
            "guidance": self.guidance,
            "training": self.training,
        }
        return serialization.msgpack_serialize(content)


def _parse(data: bytes) -> Model:
    content = serialization.msgpack_restore(data)
    if content["format"] > FORMAT_VERSION:
        raise InputError(f"its format is {content['format']}, and this fas_jax reads up to {FORMAT_VERSION}")
    aperture = Aperture(content["shape"], content["size"])
    blank = jax.eval_shape(lambda: init_denoiser(jax.random.key(0), aperture, content["network"], content["width"]))
    weights = serialization.from_state_dict(blank.weights, content["weights"])
    sound = jax.tree.map(lambda a, b: a.shape == b.shape and np.isfinite(a).all(), weights, blank.weights)
    if not jax.tree.all(sound):
        raise InputError("its weights are not finite or do not fit its network")
    with jax.ensure_compile_time_eval():
        return Model(blank.replace(weights=jax.device_put(weights)), content["guidance"], content["training"])


def _read(path: Path) -> Model:
    try:
        return _parse(path.read_bytes())
    except (InputError, OSError) as error:
        raise InputError(f"cannot load the model {path}: {getattr(error, 'strerror', error)}") from error
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise InputError(f"cannot load the model {path}: it is damaged, or is not a model file") from error


def as_model(source: Model | str | os.PathLike[str]) -> Model:
    """A model as it is, or loaded by `load_model`."""
    return source if isinstance(source, Model) else load_model(source)


_read_once = functools.cache(_read)


def load_model(source: str | os.PathLike[str] = "dcp") -> Model:
    """Read a shipped model ("dcp" or "unconditional"), a model file, or the training folder that holds one."""
    if source in SHIPPED:
        return _read_once(_SHIPPED_FOLDER / f"{source}.msgpack")
    path = Path(source)
    return _read(path / MODEL_FILE if path.is_dir() else path)
