"""Training state on disk, through Orbax."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from fas_jax.errors import InputError
from fas_jax.io.output import atomic
from fas_jax.parallel import is_leader

KEPT = 3
# Orbax reads changed bytes without complaint, and leaves reads running, which print errors, when one fails.
CHECKSUMS = "checksums.json"


class Checkpoints:
    """The last few states of one run. Leaves are stored from the host, so any devices can resume them."""

    def __init__(self, checkpointer: Any) -> None:
        self._checkpointer = checkpointer

    def save(self, step: int, tree: Any) -> None:
        """Store `tree`; it counts only once it is whole."""
        self._checkpointer.save(step, _named_leaves(jax.device_get(tree)))
        if is_leader():
            folder = self._folder(step)
            files = (path for path in folder.rglob("*") if path.is_file())
            checksums = {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in files}
            with atomic(folder / CHECKSUMS) as scratch:
                scratch.write_text(json.dumps(checksums))

    def restore(self, template: Any) -> Any:
        """The newest stored tree, or `template` if there is none."""
        latest = self._checkpointer.latest
        if latest is None:
            return template
        names, folder = _named_leaves(template), self._folder(latest.step)
        try:
            _verify(folder)
            stored = self._checkpointer.load(latest.step)
            return jax.tree.unflatten(jax.tree.structure(template), [np.asarray(stored[name]) for name in names])
        except Exception as error:  # TensorStore and Orbax report damage with many types
            raise InputError(f"the checkpoint {folder} is damaged; delete it to go on from the one before") from error

    def _folder(self, step: int) -> Path:
        return Path(self._checkpointer.directory) / str(step)


def _verify(folder: Path) -> None:
    if not (folder / CHECKSUMS).exists():  # a kill came between the checkpoint and its checksums
        return
    for name, checksum in json.loads((folder / CHECKSUMS).read_text()).items():
        if zlib.crc32((folder / name).read_bytes()) != checksum:
            raise ValueError(f"{name} has changed")


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
    """The checkpoints under an absolute path."""
    policy = ocp.training.preservation_policies.LatestN(KEPT)
    with ocp.training.Checkpointer(folder, preservation_policy=policy, cleanup_tmp_directories=True) as checkpointer:
        yield Checkpoints(checkpointer)
