"""Finding arrays and their layout in a user's file, or saying which flag would settle it."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fas_jax.aperture import Aperture
from fas_jax.errors import InputError, check_choice
from fas_jax.io.formats import Stored, read_variables
from fas_jax.io.layout import COMPLEX, Layout, Shape, named_layout, show
from fas_jax.io.output import PathLike

LISTED = 12


class ArrayFile:
    """A file's arrays by role. The first of `roles` is the main one.

    `variable` says which array has a role, as in "pilots=Y,mask=M". A bare name is for the main role,
    and "history=" says that there is none. Otherwise a role goes to the array of its own name.
    """

    def __init__(self, path: PathLike, roles: Sequence[str], variable: str | None = None) -> None:
        self.path, self.variables = Path(path), read_variables(path)
        self.named: dict[str, str] = {}
        for item in variable.split(",") if variable else ():
            role, _, name = item.rpartition("=")
            check_choice("role in --variable", role.strip() or roles[0], [*roles, "size", "shape"])
            self.named[role.strip() or roles[0]] = name.strip()
        self.claimed: set[str] = set()
        main = self.find(roles[0], self.named.get(roles[0], "").rpartition(".")[0])
        others = {*roles, "size", "shape", *self.named.values()}
        grids = [name for name, array in self.variables.items() if np.prod(array.shape) > 2]
        grids = [name for name in grids if not others.intersection((name, name.rpartition(".")[2]))]
        if main is None and len(grids) != 1:
            raise self.error(f"name the one to use as {roles[0]} with --variable={roles[0]}=NAME")
        self.claimed = self.claimed or set(grids)
        self.main = main or self.variables[grids[0]]
        self.home = next(iter(self.claimed)).rpartition(".")[0]

    def error(self, advice: str) -> InputError:
        """An error that lists what the file holds."""
        listed = [f"{name} ({show(array.shape)})" for name, array in self.variables.items()]
        more = f" and {len(listed) - LISTED} more" if len(listed) > LISTED else ""
        return InputError(f"{self.path} holds {', '.join(listed[:LISTED]) or 'no numeric array'}{more}: {advice}")

    def find(self, role: str, home: str | None = None) -> Stored | None:
        """The array with a role, if any. One beside the main array wins over those in other structs."""
        name = self.named.get(role, role)
        beside = f"{self.home if home is None else home}.{name}"
        matches = [key for key in self.variables if key == beside] or [key for key in self.variables if key == name]
        matches = matches or [key for key in self.variables if key.endswith(f".{name}")]
        if len(matches) > 1 or (not matches and self.named.get(role)):
            raise self.error(f"{len(matches) or 'none'} of them are called {name}; use --variable={role}=NAME")
        self.claimed.update(matches)
        return self.variables[matches[0]] if matches else None

    def pair(self, role: str, given: Sequence[float] | None) -> tuple[float, ...] | None:
        """`size` or `shape`, from the file or a flag. If both give it, they must agree."""
        stored = self.find(role)
        if stored is None:
            return None if given is None else tuple(given)
        values = stored.read().ravel()
        if len(values) != 2 or not stored.is_real:
            raise self.error(f"{role} must be two numbers; to pass it over, use --variable={role}=")
        if given is not None and not all(np.isclose(given, values) | (values == 0)):
            raise InputError(
                f"{self.path} has {role} {values[0]:g}x{values[1]:g}, and --{role} differs; "
                f"drop the flag, or pass the file's over with --variable={role}="
            )
        # Through text, so that a single-precision 2.3 is the 2.3 that a model was trained for.
        return tuple(float(f"{value:.7g}") for value in values)

    def aperture(self, layout: Layout, size: Sequence[float] | None) -> Aperture:
        """The aperture that the file describes."""
        found = self.pair("size", size)
        if found is None:
            raise InputError(f"{self.path} does not give the aperture's size; give it in wavelengths, as in --size=3x3")
        return Aperture(layout.shape, (found[0], found[1]))

    def layout(
        self,
        axes: str | None,
        shape: Shape | None,
        orders: Sequence[str],
        companions: Mapping[str, tuple[Stored | None, bool]],
    ) -> Layout:
        """The main array's layout: by `axes`, or else the one of `orders` that everything in the file fits.

        The first order is the documented one. It wins whenever it fits, except in a .mat file.
        `companions` gives the other arrays, each with whether it lies on the grid.
        """
        found = self.pair("shape", shape)
        shape, sizes = found and (int(found[0]), int(found[1])), self.main.shape  # type: ignore[assignment]
        if axes:
            layout = named_layout([name.strip() for name in axes.split(",")], sizes, shape)
            if COMPLEX in layout.sizes and not self.main.is_real:
                raise self.error("the array is complex already, so --axes must not name a complex axis")
            return layout
        if self.main.is_real and 2 in sizes:
            raise self.error(
                "an axis of length 2 may hold real and imaginary parts; use, say, --axes=...,rows,cols,complex"
            )
        candidates = []
        for order in orders:
            if len(sizes) == len(order.split(",")) or ("..." in order and len(sizes) >= 2):
                with contextlib.suppress(InputError):
                    candidates.append(named_layout(order.split(","), sizes, shape))
        fitting = {
            layout.flag: layout
            for layout in candidates
            if all(array is None or layout.readings(array.shape, on_grid) for array, on_grid in companions.values())
        }
        documented = candidates and candidates[0].flag in fitting and self.path.suffix.lower() != ".mat"
        if documented or len(fitting) == 1:
            return next(iter(fitting.values()))
        if fitting:
            raise self.error(f"the axes fit more than one order; choose {' or '.join(fitting)}")
        grid = f" on {show(shape)} ports" if shape else ""
        raise self.error(f"their shapes do not agree with --axes={orders[0]}{grid}; if the order differs, give --axes")
