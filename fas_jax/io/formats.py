"""Named numeric arrays in and out of .npz, .npy, .mat and .h5 files. Nothing is ever unpickled."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fas_jax.errors import InputError, check_choice
from fas_jax.io.output import PathLike, atomic

SUFFIXES = (".npz", ".npy", ".mat", ".h5", ".hdf5")
MAT5_LIMIT_BYTES = 2**31 - 2**20
_COMPLEX_PARTS = ({"real", "imag"}, {"r", "i"})


class Stored(NamedTuple):
    """An array that stays on disk where its format allows. MATLAB's HDF5 files hold it `transposed`."""

    source: Any
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[:: -1 if self.transposed else 1]

    @property
    def is_real(self) -> bool:
        return self.source.dtype.kind in "biuf"

    def read(self, axis: int = 0, indices: np.ndarray | None = None) -> np.ndarray:
        """The whole array, or the entries at rising `indices` along one axis."""
        before = (slice(None),) * (len(self.shape) - 1 - axis if self.transposed else axis)
        try:
            values = np.asarray(self.source[() if indices is None else (*before, indices)])
        except OSError as error:
            raise InputError(f"part of an array file is damaged: {error}") from error
        values = _join_parts(values) if values.dtype.names else values
        return values.T if self.transposed else values


def _is_compound(names: Any) -> bool:
    return set(names or ()) in _COMPLEX_PARTS


def _join_parts(parts: Any, names: Any = None) -> np.ndarray:
    imag, real = sorted(names or parts.dtype.names)
    with np.errstate(invalid="ignore"):
        return np.asarray(parts[real]) + 1j * np.asarray(parts[imag])


def _walk_numpy(name: str, value: Any) -> Iterator[tuple[str, Stored]]:
    """The arrays inside a value, named as MATLAB would reach them: `data.h`, `runs(2).h`, `cells{3}`."""
    value = value.toarray() if hasattr(value, "toarray") else value
    if not isinstance(value, np.ndarray) or value.size == 0:
        return
    fields = value.dtype.names
    if _is_compound(fields) and value.dtype.hasobject:
        parts = {field: np.array(value[field].tolist()) for field in fields or ()}
        whole = _join_parts(parts, fields)
        yield name, Stored(whole.reshape(value.shape if value.size > 1 else whole.shape[value.ndim :]))
    elif value.dtype.kind in "biufc" or _is_compound(fields):
        yield name, Stored(value)
    elif fields and not value.dtype.hasobject:
        for field in fields:
            yield from _walk_numpy(f"{name}.{field}".lstrip("."), value[field])
    elif value.dtype.hasobject:
        for index, entry in enumerate(value.ravel(order="F"), 1):
            if not fields:
                yield from _walk_numpy(f"{name}{{{index}}}", entry)
            for field in fields or ():
                yield from _walk_numpy(f"{name}{f'({index})' if value.size > 1 else ''}.{field}", entry[field])


def _walk_hdf5(name: str, node: Any, transposed: bool) -> Iterator[tuple[str, Stored]]:
    import h5py

    if isinstance(node, h5py.Group):
        if "OCTAVE_NEW_FORMAT" in node.attrs:
            yield from _walk_hdf5(name, node["value"], True)
        elif _is_compound(node.keys()):
            yield name, Stored(_join_parts(node, list(node)), transposed)
        else:
            for key in node:
                if not key.startswith("#") and isinstance(node.get(key, getlink=True), h5py.HardLink):
                    yield from _walk_hdf5(f"{name}.{key}".lstrip("."), node[key], transposed)
    elif node.attrs.get("MATLAB_empty") or node.attrs.get("MATLAB_class") == b"char" or not node.size:
        return
    elif node.dtype == h5py.ref_dtype:
        for index, reference in enumerate(np.ravel(node[()]), 1):
            yield from _walk_hdf5(f"{name}{{{index}}}", node.file[reference], transposed)
    elif node.dtype.kind in "biufc" or _is_compound(node.dtype.names):
        yield name, Stored(node, transposed)


def _walk_file(path: Path) -> Iterator[tuple[str, Stored]]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        array = np.load(path, mmap_mode="r")
        yield from _walk_numpy("" if array.dtype.names and not _is_compound(array.dtype.names) else "array", array)
    elif suffix == ".npz":
        with np.load(path) as archive:
            for name in archive:
                with contextlib.suppress(ValueError):  # a pickled member is passed over
                    yield from _walk_numpy(name, archive[name])
    else:
        import h5py
        import scipy.io

        if suffix != ".mat" or h5py.is_hdf5(path):
            yield from _walk_hdf5("", h5py.File(path), suffix == ".mat")
            return
        with warnings.catch_warnings(action="ignore"):  # about MATLAB objects, which hold no channels
            content = scipy.io.loadmat(path)
        for name, value in content.items():
            if not name.startswith("__") and not isinstance(value, scipy.io.matlab.MatlabOpaque):
                yield from _walk_numpy(name, value)


def read_variables(path: PathLike) -> dict[str, Stored]:
    """Every numeric array in a file, by name."""
    path = Path(path)
    check_choice("file type", path.suffix.lower(), SUFFIXES)
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        return dict(_walk_file(path))
    except Exception as error:  # each parser has errors of its own for a damaged file
        hint = " (Octave must save it with -v7)" if path.suffix.lower() == ".mat" else ""
        raise InputError(f"cannot read {path}: it is cut short, damaged, pickled or of another format{hint}") from error


def check_destination(path: PathLike, *inputs: PathLike | None) -> None:
    """Refuse, before any work is done, a file that cannot be written or that is one of the `inputs`."""
    path = Path(path)
    check_choice("file type", path.suffix.lower(), SUFFIXES)
    if path.exists() and any(given and Path(given).exists() and path.samefile(given) for given in inputs):
        raise InputError(f"the output {path} is an input too; choose another --output")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def write_variables(path: PathLike, arrays: Mapping[str, np.ndarray], mat_version: str = "5") -> None:
    """Write arrays in the format that the suffix names. A .npy file holds them as the fields of one record."""
    suffix = Path(path).suffix.lower()
    with atomic(path) as scratch:
        if suffix == ".npz":
            with scratch.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
        elif suffix == ".npy":
            fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
            with scratch.open("wb") as file:
                np.save(file, np.array(tuple(arrays.values()), fields))
        elif suffix != ".mat":
            import h5py

            with h5py.File(scratch, "w") as store:
                store.update(arrays)
        elif mat_version == "5" and all(array.nbytes < MAT5_LIMIT_BYTES for array in arrays.values()):
            import scipy.io

            scipy.io.savemat(scratch, arrays, appendmat=False, oned_as="row")
        else:
            import hdf5storage

            hdf5storage.savemat(str(scratch), dict(arrays), appendmat=False, store_python_metadata=False)
