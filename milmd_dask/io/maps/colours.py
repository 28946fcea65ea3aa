"""The colours of classes in plots, reports and a GIS."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from milmd_dask.errors import InputError, import_optional
from milmd_dask.io.class_names import match_classes, normalize_text

type Colour = tuple[int, int, int]  # red, green and blue, in [0, 255]

UNKNOWN_COLOUR: Colour = (230, 0, 160)  # magenta, which no class has
REMAINDER_COLOUR: Colour = (245, 243, 238)  # off-white, for the pixels of no material
# From Paul Tol's colour-blind-safe "muted" and "light" schemes, without the purples.
_BASE_PALETTE = "117733 DDCC77 88CCEE 332288 EE8866 44AA99 999933 882255 DDDDDD 77AADD BBCC33 FFAABB"
_PALETTE_SIZE = 256
_MIN_DISTANCE = 50  # in RGB, between a colour from the palette and a conventional or declared one
# The words of a class name that imply a colour, and its shades. The first entry that matches applies.
_CONVENTIONAL_COLOURS = {
    "red": "CC3311 882211",
    "orange": "EE7733",
    "yellow": "EEDD44",
    "green": "228833 88BB44 114422 BBDD99",
    "blue": "2266BB 88CCEE",
    "brown": "885522 BB9966",
    "black": "222222",
    "gr[ae]y": "999999 555555",
    "white|snow|ice|cloud": "F0F0F0 CCDDEE",
    "roof(top)?|building|house|built|urban|residential|commercial|impervious": "CC3311 EE9977 882211",
    "road|pavement|asphalt|concrete|street|highway|parking|sidewalk": "999999 555555 CCCCCC",
    "water|lake|river|sea|pond|ocean": "2266BB 88CCEE 113377",
    "tree|forest|wood(land)?|conifer(ous)?|deciduous": "116633 449955 0B3D20",
    "grass(land)?|vegetation|meadow|lawn|pasture|crop(land)?|shrub": "99CC55 CCDD88 669933",
    "soil|sand|bare|dirt|rock": "BB9966 885522 E5D3A8",
    "shadow": "222222",
}


def assign_colours(names: Sequence[str], declared: Sequence[str] = ()) -> list[Colour]:
    """Return a colour for each class: the ``declared`` one, else its name's conventional one, else any.

    ``declared`` has "#rrggbb" or "" for each class.
    """
    colours = {index: parse_colour(text) for index, text in enumerate(declared) if text}
    for index, name in enumerate(names):
        shades = [shade for shade in _list_conventional_shades(name) if shade not in colours.values()]
        if shades:
            colours.setdefault(index, shades[0])
    palette = np.array(_build_palette())
    if colours:
        distances = np.linalg.norm(palette[:, None] - list(colours.values()), axis=2).min(axis=1)
        # Beside conventional colours, green and blue would be read as vegetation and water.
        is_misleading = (distances < _MIN_DISTANCE) | (palette.argmax(axis=1) > 0)
        palette = palette[np.argsort(is_misleading, stable=True)]
    remaining = [index for index in range(len(names)) if index not in colours]
    colours |= {index: tuple(palette[rank % _PALETTE_SIZE].tolist()) for rank, index in enumerate(remaining)}
    return [colours[index] for index in range(len(names))]


def select_colours(names: Sequence[Any], colors: Mapping[Any, str]) -> list[str]:
    """Return "#rrggbb" for each of ``names`` that is a key of ``colors``, and "" for the others."""
    selected = np.full(len(names), "", object)
    for name, text in colors.items():
        selected[match_classes(names, name, "colors")] = format_colour(parse_colour(text))
    return list(selected)


def parse_colour(text: str) -> Colour:
    """Parse "#rrggbb" or a CSS colour name."""
    text = text.strip()
    if not re.fullmatch("#[0-9a-fA-F]{6}", text):
        try:
            text = import_optional("matplotlib.colors", "plot").CSS4_COLORS[text.lower()]
        except KeyError:
            raise InputError(f"colors must be CSS names such as red, or #rrggbb; got {text!r}.") from None
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue


def format_colour(colour: Colour) -> str:
    """Return a colour as "#rrggbb"."""
    return f"#{bytes(colour).hex()}"


def get_class_colour(index: int) -> Colour:
    """Return the palette's colour at ``index``."""
    return _build_palette()[index % _PALETTE_SIZE]


def _list_conventional_shades(name: str) -> list[Colour]:
    words = re.findall(r"[^\W\d_]+", normalize_text(name))
    for pattern, shades in _CONVENTIONAL_COLOURS.items():
        if any(re.fullmatch(f"({pattern})(e?s)?", word) for word in words):
            return [parse_colour(f"#{shade}") for shade in shades.split()]
    return []


@cache
def _build_palette() -> list[Colour]:
    """Extend the base palette by farthest-point sampling of muted colours."""
    palette = [list(bytes.fromhex(text)) for text in _BASE_PALETTE.split()]
    candidates = np.array(list(product(range(40, 221, 20), repeat=3)))
    candidates = candidates[np.abs(candidates - UNKNOWN_COLOUR).sum(axis=1) > 150]
    distances = ((candidates[:, None] - palette) ** 2).sum(axis=2).min(axis=1)
    while len(palette) < _PALETTE_SIZE:
        palette.append(candidates[distances.argmax()].tolist())
        distances = np.minimum(distances, ((candidates - palette[-1]) ** 2).sum(axis=1))
    return [(red, green, blue) for red, green, blue in palette]
