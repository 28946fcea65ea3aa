"""Separation of a field spectrometer's reflectance from the measurements that it is computed from."""

import re

import numpy as np

from milmd_dask.types import Floats

_REFLECTANCE = frozenset({"reflect", "reflectance", "refl"})
_RATIO = frozenset({"tgt", "ref"})  # Spectral Evolution's "Tgt./Ref.", without the panel's calibration
_REFERENCE = frozenset({"ref", "reference"})
_TARGET = frozenset({"tgt", "target", "sample"})
_SIGNALS = frozenset({"rad", "radiance", "irrad", "irradiance", "dn", "counts"})
_STATISTICS = frozenset({"sd", "std", "stdev", "stddev", "error", "uncertainty"})
_QUALIFIERS = frozenset({"white", "dark", "panel", "current", "raw", "norm", "values", "spectrum"})
_AUXILIARY = _REFERENCE | _SIGNALS | _STATISTICS


def extract_reflectances(names: list[str], values: Floats) -> tuple[list[str], Floats] | None:
    """Return the reflectances among (spectrum, band) ``values``, or None if they are no field measurement.

    A column is dropped only if its whole name describes a measurement, so that "white roof" is kept.
    """
    # Brackets hold either a unit or, as in "Rad. (Target)", the role.
    words = [set(re.findall(r"[^\W_]+", _strip_unit(name).casefold())) for name in names]
    reflectances = [
        index for index, parts in enumerate(words) if parts & _REFLECTANCE and not parts & _AUXILIARY
    ] or [index for index, parts in enumerate(words) if parts == _RATIO]
    vocabulary = _AUXILIARY.union(_TARGET, _QUALIFIERS, *(words[index] for index in reflectances))
    dropped = [
        index
        for index, parts in enumerate(words)
        if parts and parts <= vocabulary and index not in reflectances
    ]
    if reflectances and any(words[index] & _AUXILIARY for index in dropped):
        kept = [index for index in range(len(names)) if index not in dropped]
        return [names[index] for index in kept], values[kept]
    references = [index for index in dropped if words[index] & _REFERENCE and words[index] & _SIGNALS]
    targets = [index for index in dropped if words[index] & _TARGET and words[index] & _SIGNALS]
    if len(dropped) == len(names) and len(references) == len(targets) == 1:
        return ["reflectance"], values[targets] / np.where(values[references] > 0, values[references], np.nan)
    return None


def _strip_unit(name: str) -> str:
    return re.sub(r"(?i)[(\[](?!ref|t(ar)?ge?t|sample).*", "", name)
