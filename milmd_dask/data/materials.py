"""The material of each bag: its class as a number or a name, or True if the labels are only a mask."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from milmd_dask.display import format_names
from milmd_dask.errors import DataWarning
from milmd_dask.io.class_names import list_class_aliases, to_class_key, unify_aliases
from milmd_dask.types import Ints, Values

_MASK_VALUES = {-1.0, 0.0, 1.0, 255.0}


def encode_materials(classes: Sequence[Any], class_indices: Ints) -> Values:
    """Return each bag's entry of ``classes``. A negative bag has the index -1, and gets False, 0 or ""."""
    if all(list_class_aliases(value) & _MASK_VALUES for value in classes):
        return class_indices >= 0
    used = np.unique(class_indices[class_indices >= 0])
    keys = [to_class_key(classes[index]) for index in used]
    if all(isinstance(key, float) and key.is_integer() and key > 0 for key in keys):
        materials = np.array([0, *keys], np.int64)
    else:
        materials = np.array(["", *unify_aliases([str(classes[index]) for index in used])])
    return materials[np.searchsorted(used, class_indices, "right")]


def list_materials(materials: Values) -> Values:
    """Return the distinct materials of the positive bags, ascending."""
    return np.unique(materials[materials.astype(bool)])


def concat_materials(parts: Sequence[Values]) -> Values:
    """Concatenate the materials of several sets. Bags from a mask take the material of the other sets."""
    is_positive = np.concatenate([part.astype(bool) for part in parts])
    named = (value for part in parts if part.dtype != bool for value in list_materials(part).tolist())
    classes = list(dict.fromkeys(named))
    has_mask = any(part.dtype == bool and part.any() for part in parts)
    if has_mask and len(set(map(to_class_key, classes))) > 1:
        warnings.warn(
            f"Merged the materials {format_names(classes)} into one target, because the positive bags of "
            "another set have no class. Give those a class to keep the materials apart.",
            DataWarning,
            stacklevel=4,
        )
        return is_positive
    indices = {value: index for index, value in enumerate(classes)}
    class_indices = np.array([indices.get(value, 0) for part in parts for value in part.tolist()], int)
    return encode_materials(classes, np.where(is_positive, class_indices, -1))
