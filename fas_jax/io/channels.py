"""A user's file of channels, read in pieces and split so that nothing leaks."""

import hashlib
from typing import Any

import numpy as np
from jaxtyping import Int

from fas_jax.aperture import Aperture
from fas_jax.channel.correlation import Modes, covariance_modes
from fas_jax.errors import InputError
from fas_jax.gaussian.statistics import Sequences, unit_power_sequences
from fas_jax.io.layout import GRID_AXES, Layout, Shape
from fas_jax.io.output import PathLike
from fas_jax.io.variables import ArrayFile

Items = Int[np.ndarray, " items"]
ORDERS = ("sequence,slot,rows,cols", "rows,cols,slot,sequence", "rows,cols,sequence,slot")
SNAPSHOT_ORDERS = ("sequence,rows,cols", "rows,cols,sequence")
TEST_SHARE, VALIDATION_SHARE = 0.4, 0.1
PIECE_VALUES = 2**21
MAX_COVARIANCE_PORTS = 4096


class Channels:
    """Sequences of fields from a file that holds `h`, and perhaps `size` and `site`.

    An item is one sequence at one value of any extra axes, such as a subcarrier. Items of one site, or
    with no `site` of one sequence, form a group. Groups are dealt into the `splits` "training",
    "validation" and "test" by a fixed shuffle, so that every command and seed agrees on them. Items whose
    last slot is all zero are counted as `blocked`, and are in no split.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        size: tuple[float, float] | None = None,
        shape: Shape | None = None,
        variable: str | None = None,
        axes: str | None = None,
    ) -> None:
        file = ArrayFile(path, ("h", "site"), variable)
        site = file.find("site")
        # Three axes could as well be sequences of flat ports, unless the grid's shape says otherwise.
        snapshots = len(file.main.shape) == 3 and file.pair("shape", shape) is not None
        layout = file.layout(axes, shape, SNAPSHOT_ORDERS if snapshots else ORDERS, {"site": (site, False)})
        self.path, self.aperture = str(path), file.aperture(layout, size)
        self.slots = layout.sizes.get("slot", 1)
        others = {name: count for name, count in layout.batch.items() if name != "slot"}
        if not others:
            raise file.error("fitting and testing need several sequences; name that axis 'sequence' in --axes")
        self._stored, self._layout = file.main, layout
        self._lead = "sequence" if "sequence" in others else max(others, key=others.__getitem__)
        self._extras = int(np.prod([*others.values()])) // others[self._lead]

        sequences = np.arange(others[self._lead])
        if site is not None:
            labels = site.read()
            if labels.size != sequences.size or not np.isfinite(labels).all():
                raise file.error(f"site must give one finite number for each of the {sequences.size} sequences")
        groups = np.unique(sequences if site is None else labels.ravel(), return_inverse=True)[1]
        self.groups: Items = np.repeat(groups, self._extras)
        usable, self.fingerprint = self._scan(sequences)
        self.blocked = int(np.sum(~usable))
        self.splits = self._split(np.flatnonzero(usable))

    def _read_sequences(self, sequences: Items) -> np.ndarray:
        """The items of these rising sequences, as [sequence, extra, slot, rows, cols]."""
        layout = self._layout
        if len(layout.sizes) == len(self._stored.shape):
            values = self._stored.read(list(layout.sizes).index(self._lead), sequences)
        else:  # the file has more or fewer axes of length 1 than were named
            values = self._stored.read().reshape([*layout.sizes.values()])
            values = values.take(sequences, list(layout.sizes).index(self._lead))
        piece = Layout({**layout.sizes, self._lead: len(sequences)}, layout.shape)
        values, names = piece.standardise("h", values), list(piece.batch)
        order = sorted(range(len(names)), key=lambda axis: (names[axis] != self._lead, names[axis] == "slot"))
        return values.transpose(*order, -2, -1).reshape(len(sequences), self._extras, self.slots, *layout.shape)

    def _scan(self, sequences: Items) -> tuple[np.ndarray, str]:
        usable, digest = [], hashlib.sha256(self.groups.tobytes())
        stride = max(PIECE_VALUES // (self._extras * self.slots * self.aperture.ports), 1)
        for start in range(0, len(sequences), stride):
            values = self._read_sequences(sequences[start : start + stride])
            sound = np.isfinite(values).all(axis=(1, 2, 3, 4))
            if not sound.all():
                raise InputError(f"{self.path}: sequence {start + np.argmin(sound)} (from 0) holds NaN or infinity")
            usable.append(values[:, :, -1].any(axis=(2, 3)).ravel())
            digest.update(np.ascontiguousarray(values, np.complex64).data)
        return np.concatenate(usable), digest.hexdigest()[:16]

    def _split(self, items: Items) -> dict[str, Items]:
        # RandomState's stream is frozen, so a split, and the models trained on it, outlast NumPy releases.
        shuffle = np.random.RandomState(0).permutation
        groups, items = shuffle(np.unique(self.groups[items])), shuffle(items)
        if len(groups) < 2:
            raise InputError(
                f"{self.path} has {len(groups)} sites or sequences that are not all zero; "
                "fitting and testing need one each"
            )
        tested = max(round(TEST_SHARE * len(groups)), 1)
        held_out = tested + min(max(round(VALIDATION_SHARE * len(groups)), 1), len(groups) - tested - 1)
        test, validation, training = (
            items[np.isin(self.groups[items], part)] for part in np.split(groups, [tested, held_out])
        )
        return {"training": training, "validation": validation if validation.size else training, "test": test}

    def read(self, items: Items) -> Sequences:
        """These items, each at unit mean power."""
        sequences, places = np.unique(items // self._extras, return_inverse=True)
        return unit_power_sequences(self._read_sequences(sequences)[places, items % self._extras])

    def strangers(self, split: str, places: Items) -> Items:
        """For the items at these places in a split, other items from it, of another group where one is near."""
        items = self.splits[split]
        options = items[(places[:, None] + np.arange(1, min(max(len(items), 2), 32))) % len(items)]
        foreign = self.groups[options] != self.groups[items[places], None]
        return options[np.arange(len(places)), np.argmax(foreign, axis=1)]


def open_channels(channels: Channels | PathLike, aperture: Aperture | None = None, **reading: Any) -> Channels:
    """A channels file, opened if it is a path, and checked against `aperture` if there is one."""
    if not isinstance(channels, Channels):
        geometry: dict[str, Any] = {} if aperture is None else {"shape": aperture.shape, "size": aperture.size}
        channels = Channels(channels, **geometry | reading)
    if aperture not in (None, channels.aperture):
        raise InputError(f"{channels.path} is for {channels.aperture}, not {aperture}")
    return channels


def read_covariance(path: PathLike, aperture: Aperture, variable: str | None = None, axes: str | None = None) -> Modes:
    """A file's `covariance` over the ports. They count row by row, unless `axes` is "ports_by_column"."""
    file = ArrayFile(path, ("covariance",), variable)
    if file.main.shape != (aperture.ports,) * 2 or aperture.ports > MAX_COVARIANCE_PORTS:
        raise file.error(
            f"the covariance needs a row and a column for each of {aperture.ports} ports, up to {MAX_COVARIANCE_PORTS}"
        )
    unsure = axes is None and file.path.suffix.lower() == ".mat" and min(aperture.shape) > 1
    if unsure or axes not in (None, *GRID_AXES - {"rows", "cols"}):
        raise file.error("say how its ports are counted: --axes=ports (by row) or --axes=ports_by_column")
    order = np.arange(aperture.ports).reshape(aperture.shape, order="F" if axes == "ports_by_column" else "C").ravel()
    return covariance_modes(file.main.read()[np.ix_(order, order)])
