"""The antenna's geometry."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from fas_jax.errors import InputError, check_count, check_range

MAX_PORTS = 16_384
MAX_SIDE = 256.0
MAX_AREA = 600.0  # of (height + 1) x (width + 1): set-up time goes as its cube


@dataclasses.dataclass(frozen=True)
class Aperture:
    """A grid of `shape` = (rows, cols) ports that spans `size` wavelengths, from first port to last.

    An axis with one port has no extent, so its size is stored as 0.
    """

    shape: tuple[int, int] = (16, 16)
    size: tuple[float, float] = (3.0, 3.0)

    def __post_init__(self) -> None:
        if np.shape(self.shape) != (2,) or np.shape(self.size) != (2,):
            raise InputError(f"shape and size each take two numbers, not {self.shape} and {self.size}")
        for count, length in zip(self.shape, self.size, strict=True):
            check_count("each side of shape", count)
            check_range("size in wavelengths", length, 1e-6 if count > 1 else 0, MAX_SIDE)
        size = tuple(float(s) if n > 1 else 0.0 for n, s in zip(self.shape, self.size, strict=True))
        vars(self).update(shape=tuple(map(int, self.shape)), size=size)
        if self.ports > MAX_PORTS:
            raise InputError(f"{self.ports} ports is past the limit of {MAX_PORTS}")
        if math.prod(length + 1 for length in size) > MAX_AREA:
            raise InputError(f"{self} is past the limit of {MAX_AREA:g} on (height + 1) x (width + 1)")

    @property
    def ports(self) -> int:
        """The number of ports."""
        return self.shape[0] * self.shape[1]

    @property
    def axes(self) -> list[Float[np.ndarray, " side"]]:
        """Positions of the rows, then of the columns, in wavelengths from port (0, 0)."""
        return [np.linspace(0.0, length, count) for count, length in zip(self.shape, self.size, strict=True)]

    @property
    def flags(self) -> str:
        """The command-line flags that describe this aperture."""
        return "--shape={}x{} --size={:g}x{:g}".format(*self.shape, *self.size)

    def __str__(self) -> str:
        return "{}x{} ports over {:g}x{:g} wavelengths".format(*self.shape, *self.size)
