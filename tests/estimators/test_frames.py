"""Estimators match frame columns by name, and return results in the input's frame type."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import milmd_dask as md
from milmd_dask.data.inputs import as_pixels

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 5)) + 3 * np.arange(5)
X[:150:5, 1] += 6
BAGS = np.arange(300) // 10
LABELS = (BAGS < 15).astype(int)
NAMES = list("abcde")
INDEX = pd.Index([f"doc {i}" for i in RNG.permutation(300)], name="doc")
TABLE = pd.DataFrame(X, INDEX, NAMES)


def to_dask(frame):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, npartitions=3, sort=False)


LIBRARIES = {
    "pandas": (lambda frame: frame, pd.Series, pd.DataFrame),
    "polars": (pl.from_pandas, pl.Series, pl.DataFrame),
    "Arrow": (pa.Table.from_pandas, pa.Array, pa.Table),
    "Dask": (to_dask, dd.Series, dd.DataFrame),
}
MODELS = {
    "KNFST": (
        lambda X: md.KNFST().fit(X, LABELS),
        ["novelty_score", "decision_function", "predict", "classify"],
    ),
    "ACE": (lambda X: md.ACE([[0, 9, 6, 9, 12], [5, 3, 6, 9, 12]]).fit(X), ["predict", "transform"]),
    "MIACE": (lambda X: md.MIACE(1).fit(md.Bags(X, LABELS, BAGS)), ["decision_function", "transform"]),
    "MILMD": (lambda X: md.MILMD(1).fit(md.Bags(X, LABELS, BAGS)), ["decision_function", "predict"]),
}


def fail_on_compute(*_, **__):
    raise AssertionError("Unexpected Dask computation.")


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    fit, methods = MODELS[request.param]
    return fit(TABLE), methods


@pytest.mark.parametrize("library", LIBRARIES)
def test_scoring_ignores_column_order_and_extra_columns(fitted, library):
    model, methods = fitted
    convert, series_type, frame_type = LIBRARIES[library]
    extras = {"title": "text", "year": 2024, "day": pd.Timestamp(0), "vector": list(X[:, ::-1])}
    frame = convert(TABLE.iloc[:, ::-1].assign(**extras))
    for method in methods:
        with dask.config.set(scheduler=fail_on_compute):
            output = getattr(model, method)(frame)
        expected = getattr(model, method)(X)
        assert isinstance(output, series_type if expected.ndim == 1 else frame_type)
        output = output.compute() if library == "Dask" else output
        np.testing.assert_allclose(np.asarray(output), expected, atol=1e-6)
        if library in ("pandas", "Dask"):
            assert output.index.tolist() == INDEX.tolist()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("layout", ["columns", "vectors"])
def test_fit_on_frame_matches_fit_on_array(library, layout):
    features = TABLE if layout == "columns" else pd.DataFrame({"embedding": list(X), "year": 2024}, INDEX)
    frame = LIBRARIES[library][0](features.assign(title="text"))
    model = md.KNFST().fit(frame, LABELS)
    assert list(model.feature_names_in_) == (
        NAMES if layout == "columns" else [f"embedding[{i}]" for i in range(5)]
    )
    expected = md.KNFST().fit(X, LABELS).novelty_score(X)
    np.testing.assert_allclose(np.asarray(model.novelty_score(frame)), expected, rtol=1e-6)


@pytest.mark.parametrize("library", ["pandas", "Dask"])
def test_map_preserves_frame_index(library):
    model = md.KNFST().fit(TABLE)
    layers = model.map(LIBRARIES[library][0](TABLE))
    assert layers["sample"].values.tolist() == INDEX.tolist()
    np.testing.assert_allclose(layers["score"], model.novelty_score(X))


def test_scores_align_with_filtered_dask_frame(tmp_path, client):
    """Each file has the index 0 to 49, and Dask merges partitions when it reads few columns."""
    table = pd.DataFrame({"key": range(300), "embedding": list(X.astype("f4"))}).assign(**TABLE.reset_index())
    for part in range(6):
        table[50 * part : 50 * part + 50].to_parquet(tmp_path / f"{part}.parquet", index=False)
    unfiltered = dd.read_parquet(tmp_path)
    model = md.KNFST().fit(unfiltered, np.array(["oak", "ash"])[LABELS])
    rows = unfiltered[unfiltered["key"] >= 100]
    scored = rows.assign(score=model.novelty_score(rows), predicted=model.classify(rows)).compute()
    np.testing.assert_allclose(scored["score"], model.novelty_score(X.astype("f4")[100:]), rtol=1e-5)
    assert scored["predicted"].tolist() == model.classify(X.astype("f4")[100:]).tolist()
    np.testing.assert_allclose(model.map(rows)["score"], scored["score"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_scoring_accepts_vector_series(library):
    convert, series_type, _ = LIBRARIES[library]
    frame = convert(pd.DataFrame({"embedding": list(X)}))
    model = md.KNFST().fit(frame["embedding"])
    for output in (model.novelty_score(frame["embedding"]), model.novelty_score(frame)):
        assert isinstance(output, series_type)
        np.testing.assert_allclose(np.asarray(output), model.novelty_score(X), atol=1e-9)


def test_scoring_handles_empty_dask_partition():
    frame = to_dask(TABLE.assign(row=range(300)))
    model = md.KNFST().fit(frame[frame["row"] >= 150][NAMES])
    scores = model.novelty_score(frame[frame["row"] >= 150]).compute()
    np.testing.assert_allclose(scores, model.novelty_score(X[150:]), atol=1e-9)


@pytest.mark.parametrize("result", [lambda data: data[:, 0], lambda _: X[:, 0]], ids=["lazy", "computed"])
def test_counted_dask_frame_wraps_lazy_and_computed_results(result):
    pixels = as_pixels(to_dask(TABLE))
    output = pixels.wrap_result(result(pixels.data), "a").compute()
    pd.testing.assert_series_equal(output, TABLE["a"], check_index_type=False)


def test_missing_values_and_vectors_score_nan():
    with_missing = TABLE.astype("Float64")
    with_missing.iloc[1, 2] = pd.NA
    assert md.KNFST().fit(TABLE).novelty_score(with_missing)[:3].isna().tolist() == [False, True, False]
    vectors = pd.DataFrame({"embedding": [None, X[1], []]})
    assert md.KNFST().fit(X).novelty_score(vectors).isna().tolist() == [True, False, True]


def test_scoring_matches_wavelength_columns_to_model_bands():
    centres = 450 + 50 * np.arange(5)
    model = md.ACE(X[0]).fit(xr.DataArray(X, {"wavelength": ("band", centres)}, ("pixel", "band")))
    table = pd.DataFrame(X, columns=[f"{c / 1000} um" for c in centres]).iloc[:, ::-1].assign(lat=52.0)
    np.testing.assert_allclose(model.decision_function(table), model.decision_function(X))


def test_invalid_frames_raise_input_error():
    model = md.KNFST().fit(TABLE)
    with pytest.raises(md.InputError, match="'c'"):
        model.novelty_score(TABLE.drop(columns="c"))
    with pytest.raises(md.InputError, match="'c' must be numeric"):
        model.novelty_score(TABLE.assign(c="text"))
    with pytest.raises(md.InputError, match="'c' stores numbers as text"):
        md.KNFST().fit(TABLE.assign(c=["oops", *map(str, X[1:, 2])]))
    with pytest.raises(md.InputError, match="must have length 5; got 4"):
        md.KNFST().fit(pd.DataFrame({"embedding": [*X[:9], X[9, :4]]}))
    with pytest.raises(md.InputError, match="2 columns are named 'a'"):
        model.novelty_score(TABLE[[*NAMES, "a"]])
    with pytest.raises(md.InputError, match="collected"):
        model.novelty_score(pl.from_pandas(TABLE).lazy())


def test_as_pixels_accepts_column_named_like_frame_method():
    assert as_pixels(TABLE.rename(columns={"a": "slice"})).columns.tolist() == ["slice", *"bcde"]
