"""Training state on disk, through Orbax."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from fas_jax.errors import InputError

KEPT = 3


class Checkpoints:
    """The last few states of one run. Leaves are stored from the host, so any devices can resume them."""

    def __init__(self, checkpointer: Any) -> None:
        self._checkpointer = checkpointer

    def save(self, step: int, tree: Any) -> None:
        """Store `tree`; it counts only once it is whole."""
        self._checkpointer.save(step, _named_leaves(jax.device_get(tree)))

    def restore(self, template: Any) -> Any:
        """The newest stored tree, or `template` if there is none."""
        latest = self._checkpointer.latest
        if latest is None:
            return template
        names = _named_leaves(template)
        try:
            stored = self._checkpointer.load(latest.step)
            return jax.tree.unflatten(jax.tree.structure(template), [np.asarray(stored[name]) for name in names])
        except Exception as error:  # TensorStore and Orbax report damage with many types
            folder = self._checkpointer.directory / str(latest.step)
            raise InputError(f"the checkpoint {folder} is damaged; delete it to go on from the one before") from error


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
    """The checkpoints under an absolute path."""
    policy = ocp.training.preservation_policies.LatestN(KEPT)
    with ocp.training.Checkpointer(folder, preservation_policy=policy, cleanup_tmp_directories=True) as checkpointer:
        yield Checkpoints(checkpointer)
