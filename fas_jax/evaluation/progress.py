"""A sweep's unfinished work, kept in its output folder so that it survives a kill."""

import json
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fas_jax.errors import InputError
from fas_jax.io.output import atomic

SAVE_EVERY_S = 2.0


class Progress:
    """The `rows` of the first `points` points, and the `totals` of the next one's first `trials` trials."""

    def __init__(self, folder: Path | None, saving: bool = True) -> None:
        self._path, self._saving = folder and folder / "progress.npz", saving
        self._due = time.monotonic() + SAVE_EVERY_S
        self.rows: list[dict[str, Any]] = []
        self.points = self.trials = 0
        self.totals: np.ndarray | None = None
        if self._path and self._path.exists():
            try:
                with np.load(self._path) as stored:
                    self.rows, self.points, self.trials = json.loads(stored["state"].tobytes())
                    self.totals = stored["totals"]
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise InputError(f"{self._path} is damaged; delete it to start the sweep again") from error

    def reached(self, trials: int, totals: np.ndarray) -> None:
        """Note that `totals` now covers so many trials, and save if it is time."""
        self.trials, self.totals = trials, totals
        start = time.monotonic()
        if self._path and self._saving and start > self._due:
            state = np.frombuffer(json.dumps([self.rows, self.points, trials]).encode(), np.uint8)
            with atomic(self._path) as scratch:
                np.savez(scratch, state=state, totals=totals)
            self._due = time.monotonic() + max(SAVE_EVERY_S, 50 * (time.monotonic() - start))

    def finish_point(self, rows: list[dict[str, Any]]) -> None:
        """Note that a point is done."""
        self.rows += rows
        self.points, self.trials, self.totals = self.points + 1, 0, None

    def discard(self) -> None:
        """Forget the work, so that a later run with changed code computes everything again."""
        if self._path and self._saving:
            self._path.unlink(missing_ok=True)
