import numpy as np
import pytest
from scipy.io import savemat
from scipy.io.matlab import MatlabObject, MatlabOpaque

from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.files.matlab import read_matlab_knfst, read_named_arrays
from milmd_dask.io.spectra.files import read_spectra
from milmd_dask.io.tables.read import read_samples
from milmd_dask.labels.from_tables import read_bags

VALUES = np.random.default_rng(0).random((6, 3))


def make_cell_array(*items):
    return np.fromiter(items, object)


def save_v73(path, variables):
    import h5py

    def write_node(group, name, value):
        if isinstance(value, dict):
            node, matlab_class = group.create_group(name), "struct"
            for field, item in value.items():
                write_node(node, field, item)
        elif isinstance(value, str):
            node, matlab_class = (
                group.create_dataset(name, data=np.array([[ord(c)] for c in value], "u2")),
                "char",
            )
        elif np.asarray(value).dtype == object:
            store = group.file.require_group("#refs#")
            references = [[write_node(store, str(len(store)), item).ref] for item in value]
            node, matlab_class = group.create_dataset(name, data=references, dtype=h5py.ref_dtype), "cell"
        else:
            node, matlab_class = (
                group.create_dataset(name, data=np.atleast_2d(value).T, dtype=float),
                "double",
            )
        node.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_node(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.fixture(params=["v5", "v5 in a struct", "v7.3", "v7.3 in a struct"])
def save_matlab(request, tmp_path):
    def save(**variables):
        write = savemat if "v5" in request.param else save_v73
        write(tmp_path / "a.mat", {"data": variables} if "struct" in request.param else variables)
        return tmp_path / "a.mat"

    return save


@pytest.mark.parametrize(
    ("labels", "positive"),
    [([1.0, 0, 1], None), (make_cell_array(2, 1, 2), "2"), (make_cell_array("roof", "x", "roof"), "roof")],
)
def test_read_bags_reads_cell_arrays(save_matlab, labels, positive):
    path = save_matlab(dataBags=make_cell_array(VALUES[:1], VALUES[1:4], VALUES[4:]), labels=labels)
    bags = read_bags(path, positive=positive)
    np.testing.assert_array_equal(bags.X, VALUES)
    assert (bags.labels.tolist(), bags.sizes.tolist()) == ([1, 0, 1], [1, 3, 2])


def test_read_bags_error_names_invalid_cell(save_matlab):
    with pytest.raises(InputError, match=r"dataBags\{2\}"):
        read_bags(save_matlab(dataBags=make_cell_array(VALUES, "text"), labels=[1, 0]))


@pytest.mark.parametrize(("classes", "axes"), [(4, 3), (2, 1), (1, 1)])
def test_read_matlab_knfst_preserves_shapes(save_matlab, classes, axes):
    projection, targets = read_matlab_knfst(
        save_matlab(proj=VALUES[:, :axes], target_points=VALUES[:classes, :axes])
    )
    np.testing.assert_array_equal(projection, VALUES[:, :axes], strict=True)
    np.testing.assert_array_equal(targets, VALUES[:classes, :axes], strict=True)


def test_read_matlab_knfst_rejects_missing_or_ambiguous_model(save_matlab):
    with pytest.raises(InputError, match=r"no variable proj.*weights \(6, 3\)"):
        read_matlab_knfst(save_matlab(weights=VALUES))
    with pytest.raises(InputError, match="same number of columns"):
        read_matlab_knfst(save_matlab(proj=VALUES, target_points=VALUES.T))
    with pytest.raises(InputError, match=r"a\.proj.*b\.proj"):
        read_matlab_knfst(save_matlab(a={"proj": VALUES}, b={"proj": VALUES}))


@pytest.mark.parametrize("stored", [VALUES, VALUES.T])
def test_read_spectra_infers_orientation_from_wavelengths(save_matlab, stored):
    spectra = read_spectra(save_matlab(library=stored, wavelengths=[0.4, 0.5, 0.6]))
    np.testing.assert_array_equal(spectra, VALUES)
    np.testing.assert_allclose(spectra.wavelength, [400, 500, 600])


@pytest.mark.parametrize("length", [0, 10, 100, 200])
def test_read_named_arrays_rejects_truncated_file(save_matlab, length):
    path = save_matlab(proj=VALUES)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(StoreError, match="cannot be read"):
        read_named_arrays(path)


def test_real_matlab_files_are_read(shared_data):
    (big_endian,) = read_named_arrays(shared_data / "formats/mat/test3dmatrix_6.1_SOL2.mat").arrays.values()
    np.testing.assert_array_equal(big_endian, np.arange(1, 25).reshape((2, 3, 4), order="F"))
    assert read_named_arrays(shared_data / "formats/mat/testfile14.mat").arrays
    spectra = read_spectra(shared_data / "scenes/tgt_img_spectra.mat", names=["pea_green"])
    assert spectra.shape == (1, 72)
    np.testing.assert_allclose([spectra[0, 0], spectra.wavelength[0]], [0.00877197, 367.7], rtol=1e-6)


def test_read_bags_names_matlab_object_and_remedy(tmp_path):
    fields = np.zeros((1, 1), [("data", "O")])
    fields[0, 0] = (VALUES,)
    savemat(tmp_path / "a.mat", {"x": MatlabObject(fields, "dataset")})
    with pytest.raises(InputError, match=r"x is a MATLAB object of class dataset.*cell arrays"):
        read_bags(tmp_path / "a.mat")


@pytest.mark.parametrize("version", ["5", "7.3"])
@pytest.mark.parametrize("name", ["labels", "notes"])
def test_read_samples_rejects_matlab_object_only_if_it_has_a_role(tmp_path, version, name):
    path = tmp_path / "a.mat"
    if version == "5":
        fields = [("_TypeSystem", "O"), ("_Class", "O"), ("_ObjectMetadata", "O")]
        string = MatlabOpaque(np.array([("MCOS", "string", np.zeros((6, 1), "u4"))], fields))
        savemat(path, {"X": VALUES, name: string})
    else:
        save_v73(path, {"X": VALUES, name: [0]})
        import h5py

        with h5py.File(path, "r+") as file:
            file[name].attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=3)
    if name == "notes":
        np.testing.assert_array_equal(read_samples(path).X, VALUES)
    else:
        with pytest.raises(InputError, match=r"labels is a MATLAB object of class string.*cellstr"):
            read_samples(path)
