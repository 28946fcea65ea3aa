"""Interpretation of column names: wavelengths, and the label, bag and feature roles."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.class_names import normalize_text
from milmd_dask.io.tables.cells import MISSING_VALUES, NUMERAL
from milmd_dask.numerics.spectral.wavelengths import to_nanometres
from milmd_dask.types import Floats

type Column = str | int  # a name, or a zero-based index; negative counts from the end

LABEL_NAMES = ("bag_label", "label", "labels", "class", "class_name", "class_id", "category", "target", "y")
BAG_NAMES = ("bag", "bags", "bag_id", "bag_name", "polygon", "polygon_id", "group", "id")
OPTICAL_RANGE_NM = (200, 20_000)

_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|label|class)|(bag|class|label|sample|object|pixel|[fou])id|index|unnamed: \d+)"
    r"|.*[a-z](Id|ID)|"
)
_DATE_NAME = re.compile(r"(?i)(.*[\W_])?(date|datetime|timestamp)")  # spreadsheets may save dates as numbers
_COORDINATE_NAME = re.compile(
    r"(?i)(.*[\W_])?(lat|latitude|lon|lng|longitude|easting|northing|utm[ _]?[xyen])(\s*[(\[].*)?"
)
_WAVELENGTH_NAME = re.compile(
    r"(?:[bwxr]|band|wl|wvl|wave|wavelength|lambda|nm|rrs|refl?|reflectance|rad|radiance)?[\s_]*"
    r"(?P<number>\d+(?:[.,_]\d+)?(?:e[-+]?\d+)?)[\s_.]*[(\[]?(?P<unit>nm|[uµμ]m|nanomet\w+|micro\w+)?[)\]]?",
    re.IGNORECASE,
)
_YEAR_NAME = re.compile(r"X?(1[89]\d\d|20\d\d|2100)")  # R prefixes X to a name that starts with a digit
_MAX_CLASS_COUNT = 32


@dataclass(frozen=True)
class ColumnOptions:
    """User-specified column roles and text layout. Whatever is unspecified is inferred from the table."""

    label: Column | None = None
    bag: Column | None = None
    ignore: Sequence[Column] = ()
    features: Sequence[str] | None = None  # applied only if the table has all of them
    skip_labels: bool = False  # read only an explicit ``bag``, so that labels may have missing values
    header: bool | None = None
    comments: bool | None = None


@dataclass(frozen=True)
class ColumnRoles:
    """Column indices by role."""

    label: int | None
    bag: int | None
    decoded: tuple[int | None, int | None]  # `label` and `bag`, with None for one that is skipped
    features: list[int]
    others: list[int]  # all non-feature columns, including ignored ones
    metadata: list[tuple[Column, int]]  # the name and the index in `others` of each column without a role
    wavelengths: Floats | None  # (feature,) nanometres


def find_column_index(
    names: Sequence[object], column: Column | None, aliases: Sequence[str] = ()
) -> int | None:
    """Return the index of ``column`` or, if that is None, of the first alias in ``names``.

    Matching ignores letter case, Unicode form, spaces, hyphens and underscores.
    """
    keys = [_normalize_key(name) if isinstance(name, str) else None for name in names]
    for name in aliases if column is None else [column] if isinstance(column, str) else []:
        matches = [index for index, key in enumerate(keys) if key == _normalize_key(name)]
        if len(matches) > 1 and names.count(name) != 1:
            raise InputError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
        if matches:
            return matches[0] if len(matches) == 1 else names.index(name)
    if column is None:
        return None
    if re.fullmatch(r"-?\d+", str(column).strip()) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    raise InputError(f"There is no column {column!r}. The columns are {format_names(names)}.")


@lru_cache(2**14)
def _normalize_key(name: str) -> str:
    return re.sub(r"[ _-]+", "", normalize_text(name))


def is_identifier_name(name: str) -> bool:
    """Return whether a column name denotes ids, keys or labels rather than measurements."""
    return _IDENTIFIER_NAME.fullmatch(name) is not None


def assign_column_roles(
    names: Sequence[str], is_numeric: Sequence[bool], options: ColumnOptions, features: Iterable[int] = ()
) -> ColumnRoles:
    """Assign a role to each column. ``features`` are inferred if empty, and ``names`` may be blank."""
    columns: list[Column] = [name or index for index, name in enumerate(names)]
    ignored = {find_column_index(columns, column) for column in options.ignore}
    label = find_column_index(columns, options.label)
    bag = find_column_index(columns, options.bag)
    if label is not None and label == bag:
        raise InputError(f"Column {columns[label]!r} cannot be both the label and the bag.")
    assigned = {*ignored, label, bag}
    explicit = [index for index in features if index not in assigned]
    assigned.update(explicit)

    unassigned_names = [index if index in assigned else name for index, name in enumerate(columns)]
    # If there is an x column, y is a coordinate.
    label_names = LABEL_NAMES[:-1] if "x" in map(str.lower, names) else LABEL_NAMES
    label = find_column_index(unassigned_names, None, label_names) if label is None else label
    bag = find_column_index(unassigned_names, None, BAG_NAMES) if bag is None else bag
    remaining = {*range(len(names))} - {*assigned, label, bag}
    text_columns = [index for index in remaining if not is_numeric[index]]
    if not any(names) and label is None and len(text_columns) == 1:
        label = text_columns[0]
        remaining.remove(label)

    selected = explicit or [index for index in sorted(remaining) if is_numeric[index]]
    if any(names) and not explicit:
        reserved = {find_column_index(columns, None, [name]) for name in (*label_names, *BAG_NAMES)}
        selected = [
            index
            for index in selected
            if not (
                index in reserved or is_identifier_name(names[index]) or _DATE_NAME.fullmatch(names[index])
            )
        ]
        coordinates = _find_coordinate_columns(names)
        selected = [index for index in selected if index not in coordinates] or selected
    eligible = set(explicit) or remaining
    bands = find_band_columns(
        [name if index in eligible else "" for index, name in enumerate(names)], selected
    )
    if len(bands) < len(explicit):
        bands = {}
    if not (selected := explicit or list(bands) or selected):
        raise InputError(
            f"No column of numbers is left as a feature. The columns are {format_names(columns)}."
        )
    wavelengths = np.array([bands[index] for index in selected]) if bands else None
    others = sorted({*range(len(names))} - {*selected})
    metadata = [(columns[index], position) for position, index in enumerate(others) if index in remaining]
    decoded = (None, None if options.bag is None else bag) if options.skip_labels else (label, bag)
    return ColumnRoles(label, bag, decoded, selected, others, metadata, wavelengths)


def _find_coordinate_columns(names: Sequence[str]) -> set[int]:
    """Return the indices of the columns that locate a sample. These come in pairs; x, y, z is a vector."""
    keys = [name.casefold() for name in names]
    indices = {index for index, name in enumerate(names) if _COORDINATE_NAME.fullmatch(name)}
    for pair in ({"row", "column"}, {"row", "col"}, {"x", "y"}):
        if pair.issubset(keys) and "z" not in keys:
            indices.update(map(keys.index, pair))
    return indices if len(indices) > 1 else set()


def warn_if_label_like(location: str, roles: ColumnRoles, first_rows: Floats) -> None:
    """Warn if the first or last feature of a headerless table has the values of a label or a bag id."""
    if len(first_rows) < 10 or len(roles.features) < 3 or None not in (roles.label, roles.bag):
        return
    unique_counts = [len(np.unique(column)) for column in first_rows.T]
    max_class_count = min(_MAX_CLASS_COUNT, np.median(unique_counts) / 2)
    for index in (0, -1):
        column = first_rows[:, index]
        is_class = roles.label is None and unique_counts[index] <= max_class_count
        is_id = unique_counts[index] > 1 and (np.diff(column) >= 0).all()
        if (is_class or is_id) and (column % 1 == 0).all():
            warnings.warn(
                f"Column {roles.features[index]} of {location} looks like a label or an id, but is used as a "
                "feature. If it is not a feature, pass its index as label, bag or ignore.",
                DataWarning,
                stacklevel=4,
            )


def find_band_columns(names: Sequence[str], numeric_columns: list[int]) -> dict[int, float]:
    """Map column indices to nanometres, if the bands outnumber or follow the other numeric columns."""
    bands = parse_wavelength_names(names)
    others = set(numeric_columns) - set(bands)
    return bands if len(bands) > len(others) or (len(bands) > 2 and max(others) < min(bands)) else {}


def parse_wavelength_names(names: Sequence[str]) -> dict[int, float]:
    """Map column indices to nanometres, for names such as 450.5, 0,4505, 450.5 nm, X450 and wl_450."""
    matches = {
        index: match
        for index, name in enumerate(names)
        if (match := _WAVELENGTH_NAME.fullmatch(name.strip()))
    }
    with_unit = {index: match for index, match in matches.items() if match["unit"]}
    if 2 * len(with_unit) > len(matches):
        matches = with_unit
    numbers = np.array([float(re.sub("[,_]", ".", match["number"])) for match in matches.values()])
    are_years = all(_YEAR_NAME.fullmatch(match[0]) for match in matches.values())
    if not with_unit and (len(numbers) < 2 or are_years or not are_optical_wavelengths(numbers)):
        return {}
    default_unit = next((match["unit"] for match in with_unit.values()), None)
    bands = {
        index: float(to_nanometres(number, match["unit"] or default_unit))
        for (index, match), number in zip(matches.items(), numbers, strict=True)
    }
    return bands if are_optical_wavelengths(np.array(list(bands.values()))) else {}


def are_optical_wavelengths(numbers: Floats) -> bool:
    """Return whether unitless numbers are in the optical range. Small integers are band numbers instead."""
    low, high = OPTICAL_RANGE_NM
    if not numbers.size or not np.isfinite(numbers).all():
        return False
    if numbers.max() < low and (numbers % 1 == 0).all():
        return False
    nanometres = to_nanometres(numbers)
    return bool(low <= nanometres.min() and nanometres.max() <= high)


def check_band_names(location: str, names: Sequence[str], bands: list[int], excluded: Iterable[int]) -> None:
    """Raise InputError if an ``excluded`` numeric column appears to be a band with a malformed name."""
    for index in excluded:
        name = names[index]
        is_adjacent = index in (bands[0] - 1, bands[-1] + 1)
        is_malformed = (
            re.search(r"\d{3}|\d[.,]\d|^#", name)
            or NUMERAL.match(name)
            or (index and name.lower() in MISSING_VALUES)
        )
        if bands[0] < index < bands[-1] or (is_adjacent and is_malformed):
            raise InputError(
                f"Column {name or index!r} of {location} lies among the bands, but its name is not a "
                'wavelength. Use a name such as "450 nm", or exclude the column.'
            )
