"""Selection of classes and review verdicts, and the division of regions into positive and negative."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import compress
from typing import Any

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning, InputError
from milmd_dask.io.class_names import (
    ClassKey,
    format_class_key,
    list_class_aliases,
    normalize_text,
    resolve_class_keys,
    to_class_key,
    to_class_keys,
    warn_similar_names,
)
from milmd_dask.labels.regions import RegionPixels, Regions
from milmd_dask.types import Bools

_UNMARKED = "unmarked"  # like 0, selects the pixels that no label covers
_NEGATIVE_NAMES = {"false", "no", "background", "negative"}
_BOOLEANS = {"true", "false"}
_INTEGER_MAXIMA = {2.0**bits - 1 for bits in (8, 15, 16, 31, 32)}

# Spreadsheets localize TRUE and FALSE. "x" is absent because it can mean either.
_TRUE = "true t yes y 1 + ok tp correct right confirmed ✓ ✔ ✅ wahr ja vrai oui verdadero si sí vero sim waar"
_FALSE = "false f no n 0 -1 fp incorrect wrong rejected ✗ ✘ ❌ falsch nein faux non falso não onwaar nee"
_VERDICTS = {
    **dict.fromkeys([*_TRUE.split(), "true positive", "verdadeiro", "sì"], "true"),
    **dict.fromkeys([*_FALSE.split(), "false positive", "false alarm"], "false"),
}
_UNDECIDED = {
    "",
    "-",
    "maybe",
    "unsure",
    "not sure",
    "unclear",
    "unknown",
    "skip",
    "todo",
    "n/a",
    "na",
    "null",
}


def _normalize_verdict(value: object) -> str:
    # Strip a spreadsheet's quotes, final punctuation and the emoji variation selector.
    return normalize_text(value).strip("'\" .!\ufe0f").removesuffix(".0")


def parse_verdict(value: object) -> str | None:
    """Return "true" or "false" if ``value`` is a synonym of one, and None otherwise."""
    return _VERDICTS.get(_normalize_verdict(value))


def is_undecided(value: object) -> bool:
    """Return whether ``value`` means that the analyst has not decided."""
    text = _normalize_verdict(value)
    return text in _UNDECIDED or text.endswith("?")


def select_classes(scenes: Sequence[Regions], requested: Any) -> list[Bools]:
    """Return each scene's mask of the ``requested`` classes, by number or name. All must be in the labels."""
    keys = to_class_keys(requested)
    scene_aliases = [_list_aliases(regions, regions.classes) for regions in scenes]
    known: set[ClassKey] = {0.0, _UNMARKED, "false", "no"}
    if any(regions.is_review for regions in scenes):
        keys = [parse_verdict(key) or key for key in keys]
        known.add("true")
    known.update(*(aliases for scene in scene_aliases for aliases in scene))
    if not known.issuperset(keys):
        for regions in _deduplicate_sources(scenes):
            known.update(*_list_aliases(regions, regions.list_all_classes()))
    keys = resolve_class_keys(keys, known)
    if unknown := [key for key in keys if key not in known]:
        name = format_class_key(unknown[0])
        raise InputError(f"No label has the class {name}. The classes are: {_format_classes(scenes)}.")
    warn_similar_names(keys, known - {_UNMARKED, "false", "no"})
    return [np.array([not aliases.isdisjoint(keys) for aliases in scene], bool) for scene in scene_aliases]


def select_marked_classes(scenes: Sequence[Regions], requested: Any) -> list[Bools]:
    """Like ``select_classes``, but select all classes for None, and never a raster's unmarked class."""
    if requested is None:
        _reject_fill_values(scenes, _infer_fill_values(scenes))
        return [~(_match_keys(regions, 0.0) & regions.is_raster) for regions in scenes]
    masks = select_classes(scenes, requested)
    for regions, mask in zip(scenes, masks, strict=True):
        if regions.is_raster and mask[_match_keys(regions, 0.0)].any():
            raise InputError("In a label raster, 0 means unmarked. Give that class another number.")
    return masks


def _list_aliases(regions: Regions, classes: list[Any]) -> list[set[ClassKey]]:
    """Return the keys that select each class: its value's aliases and its name."""
    names = {to_class_key(name) for name in regions.class_names.values()}
    aliases = [
        {*list_class_aliases(value, reserved=names), to_class_key(regions.class_names.get(value, value))}
        for value in classes
    ]
    if _has_class_verdicts(regions):
        return [keys if "false" in keys else {*keys, "true"} for keys in aliases]
    return aliases


def _has_class_verdicts(regions: Regions) -> bool:
    """Return whether ``regions`` are a review whose confirmed objects each have a class in place of true."""
    return regions.is_review and "true" not in regions.list_all_classes()


def _deduplicate_sources(scenes: Sequence[Regions]) -> list[Regions]:
    """Return the regions of one scene for each label set."""
    return list({regions.list_all_classes: regions for regions in scenes}.values())


def _match_keys(regions: Regions, *keys: ClassKey) -> Bools:
    return np.array([to_class_key(value) in keys for value in regions.classes], bool)


def _infer_fill_values(scenes: Sequence[Regions]) -> list[float]:
    """Return the unnamed classes that look like no-data: negative, or an isolated integer type maximum."""
    keys = {to_class_key(value) for regions in scenes for value in regions.classes}
    if keys & _INTEGER_MAXIMA:  # only the whole raster shows whether it is a binary mask
        for regions in _deduplicate_sources(scenes):
            keys.update(map(to_class_key, regions.list_all_classes()))
    if keys <= {-1.0, 1.0} or any(keys <= {0.0, maximum} for maximum in _INTEGER_MAXIMA):
        return []
    fill_values = {
        key
        for regions in scenes
        for value in regions.classes
        if value not in regions.class_names and isinstance(key := to_class_key(value), float)
        if key < 0 or (regions.is_raster and key in _INTEGER_MAXIMA and key - 1 not in keys)
    }
    return sorted(fill_values)


def _reject_fill_values(scenes: Sequence[Regions], fill_values: list[float]) -> None:
    if fill_values:
        description = "negative classes" if fill_values[0] < 0 else f"the class {fill_values[0]:.0f}"
        raise InputError(
            f"The labels have {description}, which may mean no-data: {_format_classes(scenes)}. "
            "Declare the no-data value, or name the classes to use."
        )


def _format_classes(scenes: Sequence[Regions]) -> str:
    return format_names(list(dict.fromkeys(name for regions in scenes for name in regions.class_labels)))


@dataclass(frozen=True)
class RegionRoles:
    """Which regions contain targets, and which pixels are known to contain none."""

    positive: Bools  # (region,)
    negative: Bools  # (region,)
    unmarked_is_negative: bool

    def to_masks(self, labels: RegionPixels) -> tuple[Bools, Bools]:
        """Return masks of the positive and the negative pixels. A pixel in both roles is positive."""
        positive = labels.to_mask(self.positive)
        negative = labels.to_mask(self.negative)
        if self.unmarked_is_negative:
            negative |= labels.unmarked
        return positive, negative & ~positive


def assign_roles(scenes: Sequence[Regions], positive: Any, negative: Any) -> list[RegionRoles]:
    """Return each scene's roles for the ``positive`` and ``negative`` options of ``make_bags``."""
    if positive is None and negative is not None:
        negative_keys = to_class_keys(negative)
        _reject_fill_values(
            scenes, [fill for fill in _infer_fill_values(scenes) if fill not in negative_keys]
        )
    else:
        positive_masks = select_marked_classes(scenes, positive)
    if positive is None:
        positive_masks = _select_default_positives(scenes)
    _reject_unknown_verdicts(scenes, positive, negative)
    if negative is None:
        negative_masks = _select_default_negatives(scenes, positive_masks)
    else:
        negative_masks = select_classes(scenes, negative)
    has_negative_class = any(mask.any() for mask in negative_masks)
    if negative is None and not has_negative_class and any(regions.zero_is_nodata for regions in scenes):
        message = "The label raster has only targets and no-data, so its no-data, 0, is treated as unmarked."
        warnings.warn(message, DataWarning, stacklevel=3)
    roles = []
    for regions, is_positive, is_negative in zip(scenes, positive_masks, negative_masks, strict=True):
        if positive is not None and (conflicts := is_positive & is_negative).any():
            name = regions.classes[np.argmax(conflicts)]
            raise InputError(f"Class {name!r} is in both positive and negative. Remove it from one.")
        if negative is None:
            unmarked_is_negative = not (regions.is_review or (regions.zero_is_nodata and has_negative_class))
        else:
            unmarked_is_negative = _includes_unmarked(regions, to_class_keys(negative), is_negative)
        positive_regions = (is_positive & ~is_negative)[regions.codes]
        roles.append(RegionRoles(positive_regions, is_negative[regions.codes], unmarked_is_negative))
    return roles


def _select_default_positives(scenes: Sequence[Regions]) -> list[Bools]:
    """Select all classes but 0, -1 and negative names, which include "F" only if all names are verdicts."""
    pairs = [
        (list(map(to_class_key, scene.class_labels)), ~_match_keys(scene, 0.0, -1.0)) for scene in scenes
    ]
    marked_keys = {key for keys, mask in pairs for key in compress(keys, mask)}
    negative_keys: set[ClassKey] = set(_NEGATIVE_NAMES)
    if set(map(parse_verdict, marked_keys)) == {"true", "false"}:
        negative_keys.update(key for key in marked_keys if parse_verdict(key) == "false")
    return [mask & np.array([key not in negative_keys for key in keys], bool) for keys, mask in pairs]


def _select_default_negatives(scenes: Sequence[Regions], positive_masks: list[Bools]) -> list[Bools]:
    """Select the classes that are not positive, except those that may be no-data."""
    fill_values = [fill for fill in _infer_fill_values(scenes) if fill != -1]
    pairs = list(zip(scenes, positive_masks, strict=True))
    negative_masks = [~mask & ~_match_keys(regions, *fill_values) for regions, mask in pairs]
    if not any(mask.any() for mask in negative_masks):  # then it is background, as in a raster of 1 and 255
        return [~mask for mask in positive_masks]
    for fill in fill_values:
        if any((_match_keys(regions, fill) & ~mask).any() for regions, mask in pairs):
            message = f"Left out class {fill:.0f}, which may mean no-data. Add it to negative to use it."
            warnings.warn(message, DataWarning, stacklevel=4)
            break
    return negative_masks


def _includes_unmarked(regions: Regions, keys: list[ClassKey], class_mask: Bools) -> bool:
    """Return whether ``keys`` select the unmarked pixels. In a review, 0 is a verdict instead."""
    if regions.is_raster and class_mask[_match_keys(regions, 0.0)].any():
        return True
    is_class_name = any(_UNMARKED in aliases for aliases in _list_aliases(regions, regions.classes))
    return (_UNMARKED in keys and not is_class_name) or (0.0 in keys and not regions.is_review)


def _reject_unknown_verdicts(scenes: Sequence[Regions], positive: Any, negative: Any) -> None:
    """Raise ``InputError`` for a typo such as "ture" or "flase", which could invert a label."""
    if positive is not None and (
        negative is not None or not all(map(parse_verdict, to_class_keys(positive)))
    ):
        return
    keys = {key for classes in (positive, negative) if classes is not None for key in to_class_keys(classes)}
    verdicts = {
        str(value)
        for regions in scenes
        if regions.is_review
        for value in regions.classes
        if not _has_class_verdicts(regions)
        or get_close_matches(normalize_text(value), _BOOLEANS, cutoff=0.75)
    }
    if unknown := sorted(text for text in verdicts - _BOOLEANS if to_class_key(text) not in keys):
        raise InputError(
            f"The verdicts {format_names(unknown)} are neither true nor false. Correct or clear them, "
            "or list them in positive and negative."
        )
