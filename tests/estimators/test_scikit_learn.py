"""The estimators follow scikit-learn's conventions. RX and KNFST run its checks in their own test files."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import milmd_dask as md

RNG = np.random.default_rng(0)
IDS = np.arange(400) // 10
Y = (IDS < 15).astype(int)
X = pd.DataFrame(RNG.normal(size=(400, 4)), columns=list("abcd"), index=np.arange(400) + 1000)
X.iloc[:150:10, 0] += 8

INAPPLICABLE_CHECKS = {"check_fit2d_predict1d": "A 1-D input is one spectrum, and gets one score."}
# The other checks fit (X, y) with a label per instance, but the learners also require each instance's bag.
CHECKS_WITHOUT_DATA = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimator_tags_renamed",
    "check_valid_tag_types",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_estimators_unfitted",
]


class ResizedACE(md.ACE):
    """The checks vary the band count and scale, which ``spectra`` must match. SMF has the same methods."""

    def fit(self, X, y=None):
        values = np.asarray(X)
        spectra = self.spectra
        if values.ndim == 2 and values.size and values.dtype.kind != "c":
            self.spectra = np.nanmax(values.astype(float), axis=0) + 0.1
        try:
            return super().fit(X, y)
        finally:
            self.spectra = spectra


@estimator_checks.parametrize_with_checks(
    [ResizedACE((1.0,))], expected_failed_checks=lambda _: INAPPLICABLE_CHECKS, xfail_strict=True
)
def test_spectrum_detector_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("learner", [md.MILMD, md.MIACE])
@pytest.mark.parametrize("check", CHECKS_WITHOUT_DATA)
def test_learner_passes_scikit_learn_checks(learner, check):
    getattr(estimator_checks, check)(learner.__name__, learner())


@pytest.mark.parametrize("estimator", [md.KNFST(), ResizedACE((1.0,))], ids=["KNFST", "ACE"])
@pytest.mark.parametrize(
    "check", ["check_transformer_get_feature_names_out_pandas", "check_set_output_transform"]
)
def test_transformer_passes_output_name_checks(estimator, check):
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        md.RX(),
        md.KNFST(),
        md.ACE([3.0, 0, 0, 0]),
        md.SMF([3.0, 0, 0, 0]),
        md.MIACE(),
        md.MILMD(1, plain=True),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_pipeline_with_set_output_matches_the_estimator_on_scaled_data(estimator):
    options = {"groups": IDS} if hasattr(estimator, "explain") else {}
    pipeline = make_pipeline(StandardScaler(), clone(estimator)).set_output(transform="pandas")
    pipeline.fit(X, Y, **{f"{pipeline.steps[-1][0]}__{name}": value for name, value in options.items()})
    scaled = ((X - X.mean()) / X.std(ddof=0)).to_numpy()
    estimator.fit(md.Bags(scaled, Y, IDS)) if options else estimator.fit(scaled, Y)
    assert_allclose(pipeline.decision_function(X), estimator.decision_function(scaled), atol=1e-4)
    if hasattr(estimator, "transform"):
        frame = pipeline.transform(X)
        assert frame.index.equals(X.index)
        assert list(frame) == list(pipeline.get_feature_names_out())


def test_mixture_regressor_works_in_a_pipeline():
    spectra = np.eye(4) / 2 + 0.2
    mixtures = pd.DataFrame(RNG.dirichlet([0.5] * 4, 400) @ spectra, X.index)
    regressor = md.MixtureRegressor(spectra, ["a", "a", "b", "b"])
    for check in CHECKS_WITHOUT_DATA:
        getattr(estimator_checks, check)("MixtureRegressor", regressor)
    pipeline = make_pipeline(SimpleImputer(), regressor).set_output(transform="pandas")
    assert pipeline.fit(mixtures).predict(mixtures).index.equals(X.index)


@pytest.mark.parametrize("coef0", [np.nan, np.inf, "1", None])
def test_knfst_rejects_invalid_coef0(coef0):
    with pytest.raises(md.InputError, match="coef0 must be"):
        md.KNFST("polynomial", coef0=coef0).fit(X, Y)
