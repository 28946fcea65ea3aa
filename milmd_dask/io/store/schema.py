"""The keys of every store, each declared once.

A table maps a stored key (left) to the Python attribute that holds its value (right). A dotted attribute is a
field of a nested dataclass. Released stores depend on the keys, so a rename changes only the right side.
A new key is one more line: a store without it loads with the attribute's default value.
"""

from collections.abc import Mapping

type FieldTable = Mapping[str, str]

# Raise it for a key that changes scores, which an older reader would silently ignore.
FORMAT_VERSION = 3
STORE_ID_ATTRIBUTE = "milmd_store"  # on every array; its value changes each time that the store is rewritten


def _map_to_self(*names: str) -> FieldTable:
    """Return a table of attributes that are stored under their own names."""
    return {name: name for name in names}


# Cube and bags stores

CUBE_BANDS = _map_to_self("good_band", "scale", "offset", "wavelength", "fwhm", "names")
BAG_ARRAYS = ("labels", "names", "sizes", "materials", "is_unmarked")  # one entry per bag
BAGS_DIMENSIONS: Mapping[str, tuple[str, ...]] = {
    "X": ("instance", "band"),
    "codes": ("instance",),
    "positions": ("instance", "axis"),
    "finite": ("instance", "byte"),
    "gaps": ("gap", "end"),
    "kept": ("code",),
    "scene_sample": ("sample", "band"),
    **dict.fromkeys(BAG_ARRAYS, ("bag",)),
    **dict.fromkeys(("wavelength", "columns", "good_bands", "scale", "offset"), ("band",)),
}
SCENE_INFO = _map_to_self("name", "shape", "crs", "transform", "source")

# Components of target detectors

DETECTOR_BACKGROUND: FieldTable = {
    "mean_": "mean",
    "covariance_": "covariance",
    "whitener_": "whitener",
    "background_scores_": "background_scores",
}
RESCORING: FieldTable = {
    "rescoring_axes_": "axes",
    "rescoring_weights_": "weights",
    "rescoring_pooling_": "pooling",
    "rescoring_signature_weight_": "signature_weight",
    "rescoring_forest.features_": "forest.features",
    "rescoring_forest.cuts_": "forest.thresholds",
    "rescoring_forest.leaves_": "forest.leaves",
    "rescoring_band_means_": "band_means",
    "rescoring_shape_forest.features_": "shape_forest.features",
    "rescoring_shape_forest.cuts_": "shape_forest.thresholds",
    "rescoring_shape_forest.leaves_": "shape_forest.leaves",
    "rescoring_prototypes_": "prototypes",
    "rescoring_reach_": "distance_scale",
    "rescoring_softness_": "distance_offset",
    "rescoring_oddness_weight_": "outlier_weight",
    "rescoring_usual_oddness_": "mean_log_norm",
}
MATERIAL_MODEL: FieldTable = {
    "material_signatures_": "signature_materials",
    "material_uses_signatures_": "uses_signatures",
    "material_prevalences_": "prevalences",
    "material_axes_": "axes",
    "material_centres_": "centres",
    "material_weights_": "weights",
    "material_biases_": "biases",
    "material_accuracies_": "accuracies",
    "material_replaces_rescoring_": "replaces_rescoring",
}
DETECTOR_CONTEXT: FieldTable = {
    "context_scales_": "scales",
    "context_levels_": "levels",
}
BAG_CLASSIFIER: FieldTable = {
    "whole_bags_forest.features_": "forest.features",
    "whole_bags_forest.cuts_": "forest.thresholds",
    "whole_bags_forest.leaves_": "forest.leaves",
    "whole_bags_ridge.mean_": "ridge.mean",
    "whole_bags_ridge.scales_": "ridge.scales",
    "whole_bags_ridge.anchors_": "ridge.anchors",
    "whole_bags_ridge.weights_": "ridge.weights",
    "whole_bags_negative_scores_": "negative_scores",
    "whole_bags_largest_bag_": "max_bag_size",
}
PROBABILITY_MODEL: FieldTable = {
    f"probability_{part}_{name}_": f"{part}.{name}"
    for part in ("pixel", "bag", "classifier")
    for name in ("intercept", "slope")
}
SEARCH_RESULT_KEY = "search_"  # a JSON object with the keys of SEARCH_RESULT
SEARCH_RESULT = _map_to_self(
    "indices",
    "signatures",
    "objective",
    "terms",
    "n_combinations",
    "n_scored",
    "gap",
    "seconds",
    "runners_up",
)
UNMIXER: FieldTable = {
    "unmixer_axes_": "axes",
    "unmixer_prototypes_": "prototypes",
    "unmixer_forest.features_": "forest.features",
    "unmixer_forest.thresholds_": "forest.thresholds",
    "unmixer_forest.leaves_": "forest.leaves",
}

# Components of KNFST

CENTRE_KEY = "fit_centre_"
MODEL_SIZE_KEY = "fit_size_"
NOVELTY_FIT: FieldTable = {
    "fit_axes_": "guide_axes",
    "fit_extent_": "extent",
    "tally_classes_": "class_statistics.classes",
    "tally_counts_": "class_statistics.counts",
    "tally_optimism_": "class_statistics.optimism",
    "router_centres_": "router.centres",
    "router_parents_": "router.parents",
    "probes_distances_": "calibration_samples.distances",
    "probes_nearest_": "calibration_samples.neighbour_distances",
    "probes_labels_": "calibration_samples.labels",
    "probes_assigned_": "calibration_samples.predicted_labels",
    "probes_lots_": "calibration_samples.random_keys",
    "probes_leaves_": "calibration_samples.leaves",
    "probes_positions_": "calibration_samples.positions",
    "probes_guides_": "calibration_samples.guides",
    "calibration_offset_": "calibration.offset",
    "calibration_allowances_": "calibration.allowances",
    "calibration_log_thresholds_": "calibration.log_thresholds",
    "calibration_knee_": "calibration.knee",
    "calibration_edge_": "calibration.reference_level",
    "calibration_usual_nearest_": "calibration.median_neighbour_distance",
}
NOVELTY_METRIC: FieldTable = {
    "metric_origin_": "origin",
    "metric_scale_": "scale",
    "metric_directions_": "directions",
    "metric_components_": "components",
    "metric_log_length_": "log_length",
    "metric_brightness_weights_": "brightness_weights",
}
NOVELTY_DENSITY: FieldTable = {
    "density_centres_": "centres",
    "density_variances_": "variances",
    "density_max_spacings_": "max_spacings",
    "density_unit_": "unit",
}
NOVELTY_CONTEXT: FieldTable = {
    "context_axes_": "guide_axes",
    "context_floor_": "min_log_score",
    "context_lone_discount_": "max_reduction",
    "context_filtered_": "filtered_quantiles",
    "context_plain_": "unfiltered_quantiles",
    "context_class_strength_": "class_strength",
}
REGION: FieldTable = {
    "rows": "samples.rows",
    "labels": "samples.labels",
    "groups": "samples.groups",
    "positions": "samples.positions",
    "centres": "centres",
    "left_out": "leave_out_results",
    "cells": "cell_sizes",
    "members": "cell_members",
    "weights": "cell_weights",
}
# A single region is stored among the model's keys. Several are groups in REGIONS_DIRECTORY, and
# REGION_INDEX_KEY lists the [leaf, group name, sample count] of each.
SINGLE_REGION: FieldTable = {f"region_{key}_": attribute for key, attribute in REGION.items()}
REGION_INDEX_KEY = "fit_regions_"
REGIONS_DIRECTORY = "regions"

# Estimators. A parameter is stored under its public name, and a fitted attribute if the model has it.

_MODEL = _map_to_self("n_features_in_", "good_bands_", "wavelengths_", "magnitude_", "feature_names_in_")
_DETECTOR = {**_MODEL, **_map_to_self("spectra_", "signatures_", "signature_names_")}
_SPECTRUM_DETECTOR = {**_DETECTOR, **_map_to_self("chance_rate_", "chance_threshold_")}
_LEARNER = {
    **_DETECTOR,
    **_map_to_self("scene_sample_"),
    **_map_to_self("bag_names_", "bag_sizes_", "bag_scores_", "bag_pixels_", "bag_signatures_"),
    **_map_to_self("bag_scenes_", "bag_rows_", "bag_columns_", "bag_xs_", "bag_ys_"),
}

# By the store's attribute "estimator", which is the public name of the class.
MODEL_SCHEMAS: Mapping[str, FieldTable] = {
    "ACE": _SPECTRUM_DETECTOR,
    "SMF": _SPECTRUM_DETECTOR,
    "MIACE": _LEARNER,
    "MILMD": {
        **_LEARNER,
        **_map_to_self("history_", "likely_targets_", "materials_"),
        **_map_to_self("held_out_auc_", "held_out_bag_auc_", "held_out_bag_scores_"),
        "negative_bag_surprises_": "negative_bag_neg_log_p_",
    },
    "MixtureRegressor": {**_MODEL, **_map_to_self("materials_", "spectra_", "modelled_fraction_")},
    "KNFST": {**_MODEL, **_map_to_self("scene_sample_", "classes_", "gamma_", "coef0_", "seed_")},
    "RX": {
        **_MODEL,
        **_map_to_self("mean_", "axes_", "variances_", "window_", "spreads_", "pixel_scores_", "map_scores_"),
    },
}
