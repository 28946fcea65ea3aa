import csv

import numpy as np
import pandas as pd
import pytest

import milmd_dask as md
from milmd_dask.errors import InputError, StoreError
from milmd_dask.io.tables import csv as table_csv
from milmd_dask.io.tables import partitions
from milmd_dask.io.tables.columns import find_column_index
from milmd_dask.io.tables.csv import get_numeric_column, read_text_frame, write_csv
from milmd_dask.io.tables.layout import detect_table_layout

CLEAN = "name,x,count\nred roof,0.5,1\ngrass,-1.25,2\nwater,,3\n"
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("-1.25", '"-1,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": 'name         x  count\n"red roof"  0.5  1\ngrass  -1.25  2\nwater  NA  3\n',
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Field survey, June\n\n" + CLEAN,
    "padded title": "Field survey,,\n,,\n" + CLEAN,
    "delimiter hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "comments": "@relation x\n@inputs a, b, c\n" + CLEAN.replace("grass", "# checked\ngrass"),
    "commented header": "# " + CLEAN,
    "comment with the table's width": CLEAN.replace("grass", "# slate,too dark,4\ngrass"),
    "metadata": "Site: north\nGains: 1, 2, 4\n" * 4 + CLEAN,
    "metadata with the table's width": "Operator,A and B,team 2\nDate,1 June,noon\n\n" + CLEAN,
    "aligned, with comments": '# A survey made in June\n# name x count\n"red roof" 0.5 1\n# bad one\n'
    "grass -1.25 2\nwater NA 3\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("grass", "name,x,count\ngrass"),
    "some trailing delimiters": CLEAN.replace("1\n", "1,,\n"),
    "comment with commas": CLEAN.replace("grass", "% checked, twice\n# a,b,c,d\ngrass"),
    "mixed line endings": CLEAN.replace("1\n", "1\r").replace("2\n", "2\r\n"),
    "space before a quote": CLEAN.replace("red roof", ' "red roof"').replace("0.5", ' "0.5"'),
    "no last line ending": CLEAN.strip(),
    "plus signs and other blanks": CLEAN.replace("0.5", "+0.5").replace(",,", ", None ,"),
    "non-breaking spaces": CLEAN.replace("red roof", "red\xa0roof\xa0"),
    "joined files": CLEAN.replace("grass", "\ufeffname,x,count\ngrass"),
    "typeset minus": CLEAN.replace("-", "\u2212"),
}


@pytest.fixture(params=["Python", "Arrow"])
def parser(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(table_csv, "_can_arrow_parse", lambda *_: False)


@pytest.fixture
def read(tmp_path, parser):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_text_frame(tmp_path / "table.csv")

    return read_text


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_text_frame_accepts_format_variants(read, variant):
    expected = pd.DataFrame(
        {"name": ["red roof", "grass", "water"], "x": [0.5, -1.25, None], "count": [1, 2, 3]}
    )
    pd.testing.assert_frame_equal(read(VARIANTS[variant]).reset_index(drop=True), expected)


@pytest.mark.parametrize("size", [12, 30, 2**20])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_read_samples_is_independent_of_block_size(tmp_path, monkeypatch, parser, size, is_lazy):
    monkeypatch.setattr(table_csv, "TEXT_BLOCK_BYTES", size)
    monkeypatch.setattr(partitions, "LAZY_BYTES", 0 if is_lazy else 2**20)
    for variant, text in VARIANTS.items():
        (tmp_path / "a.csv").write_bytes(text.encode())
        table = md.read_samples(tmp_path / "a.csv")
        np.testing.assert_array_equal(table.X, [[0.5, 1], [-1.25, 2], [np.nan, 3]], variant)
        assert [" ".join(name.split()) for name in table.metadata["name"]] == ["red roof", "grass", "water"]


def test_opening_lazy_table_of_only_features_converts_no_numbers(tmp_path, monkeypatch):
    read_csv = table_csv.csv.read_csv
    data_types = set()

    def record_types(*arguments):
        table = read_csv(*arguments)
        data_types.update(map(str, table.schema.types))
        return table

    monkeypatch.setattr(partitions, "LAZY_BYTES", 0)
    monkeypatch.setattr(table_csv.csv, "read_csv", record_types)
    (tmp_path / "a.csv").write_text("red,green\n0.5,1.5\n2.5,3.5\n")
    table = md.read_samples(tmp_path / "a.csv")
    assert data_types == {"string"}
    np.testing.assert_array_equal(table.X, [[0.5, 1.5], [2.5, 3.5]])


@pytest.mark.parametrize("delimiter", " ,\t")
@pytest.mark.parametrize("title", ["", "Three bands of a camera\n"])
def test_read_samples_parses_numpy_savetxt_header(tmp_path, delimiter, title):
    X = np.random.default_rng(0).random((4, 3))
    header = title + delimiter.join(["450", "550", "650"])
    np.savetxt(tmp_path / "a.txt", X, delimiter=delimiter, header=header, footer="the very end")
    table = md.read_samples(tmp_path / "a.txt")
    np.testing.assert_array_equal(table.X, X)
    assert table.X["wavelength"].to_numpy().tolist() == [450, 550, 650]


@pytest.mark.parametrize("key", ["0X1F", "0x1f", "-007"])
def test_read_samples_keeps_non_canonical_numeric_keys_as_text(tmp_path, key):
    (tmp_path / "a.csv").write_text(f"doc_key,a\n{key},1\n5,2\n")
    assert md.read_samples(tmp_path / "a.csv").metadata["doc_key"].tolist() == [key, "5"]


@pytest.mark.parametrize("cell", ["(0.5)", "0.5-"])
def test_read_samples_rejects_accounting_negatives(tmp_path, parser, cell):
    (tmp_path / "a.csv").write_text(f"a,b\n1,{cell}\n2,{cell}\n")
    with pytest.raises(InputError, match=r"Line 2 .* column 'b' is not a number"):
        md.read_samples(tmp_path / "a.csv")


def test_read_samples_skips_repeated_wavelength_header(tmp_path):
    (tmp_path / "a.csv").write_text("450,550\n0.1,0.2\n450,550\n0.3,0.4\n")
    np.testing.assert_array_equal(md.read_samples(tmp_path / "a.csv").X, [[0.1, 0.2], [0.3, 0.4]])


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("1,3,2\n4,5,6\n", [0, 1, 2], 2),
        ("grass,0.3,0.4\nroof,0.5,0.6\n", [0, 1, 2], 2),
        ("1,5;2,5\n3,5;4,5\n", [0, 1], 2),
        ("450,550\n0.1,0.2\n", ["450", "550"], 1),
        ("name,0.45,0.55\ngrass,0.1,0.2\n", ["name", "0.45", "0.55"], 1),
        (",0,1\n0,5,6\n", [0, "0", "1"], 1),
        ("0,1,2\n0.5,0.25,1.0\n", ["0", "1", "2"], 1),
        ("kind,0,1,2\nroof,0.5,0.25,1.0\n", ["kind", "0", "1", "2"], 1),
        ("0,1,2,3,4,5\n310,120,330,140,350,160\n", [*"012345"], 1),
        ("0,1,2,cover\n310,120,330,1\n", [*"012", "cover"], 1),
        ("400,1200\n410,1100\n420,900\n430,950\n", [0, 1], 4),
        ("0.374541,0.950714\n0.731993,0.598658\n", [0, 1], 2),
        ("400,500,600,700,800,900\n300,350,600,610,980,990\n", ["400", "500", "600", "700", "800", "900"], 1),
        ("900,800,700,600,500,400\n300,950,600,610,980,190\n", ["900", "800", "700", "600", "500", "400"], 1),
        ("a,b\nc,d\n", ["a", "b"], 1),
        ("site,1,2,3,4,5,6\nnorth,.3,.1,.3,.1,.3,.1\n", ["site", *"123456"], 1),
        ("0.0,1.0,2.0,3.0,4.0,5.0\n.3,.1,.3,.1,.3,.1\n", [0, 1, 2, 3, 4, 5], 2),
        ("% cover,class\n0.5,1\n", ["% cover", "class"], 1),
        ("@timestamp,a,b\n1,2,3\n", ["@timestamp", "a", "b"], 1),
        ("#,a,b\n1,2,3\n", ["#", "a", "b"], 1),
        ("% a b\n1 2\n", ["a", "b"], 1),
        ("# my data\n1 3 2\n", [0, 1, 2], 1),
        ("# 0.52,0.31,0.45\n0.41,0.62,0.33\n", [0, 1, 2], 1),
        ("#N/A,#N/A\n1,2\n#N/A,\n", [0, 1], 3),
        ('text,a\n"# Title",1\n#12,2\n@name,3\n', ["text", "a"], 3),
        ("class,a\nsum,1\nébano,2\n", ["class", "a"], 2),
        ("nan,nan\n1,2\n", [0, 1], 2),
        (".4,.5,.6,.7,.8,.9\n.3,.1,.3,.1,.3,.1\n", [".4", ".5", ".6", ".7", ".8", ".9"], 1),
    ],
)
def test_read_text_frame_detects_header(read, text, columns, rows):
    frame = read(text)
    assert (list(frame.columns), len(frame)) == (columns, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no table"),
        ("a,b\n", "no rows"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4 .* total"),
        ("crop,450,550\noat,900,800\noat,700,600\n", "header or data"),
        ("490,560,665,842\n410,720,530,3100\n380,690,480,2900\n", "header or data"),
        ("665,560,490\n530,720,410\n480,690,380\n", "header or data"),
        ("0.45,0.55,0.65\n0.12,0.31,0.22\n0.52,0.61,0.72\n", "header or data"),
        ("plot,450,550\na,900,800\nb,700,600\n", "header or data"),
        ("1 3 2\n4 5 6\n7  9\n", "Line 3 .* 2 cells"),
        ("0\n0.5\n0.7\n", "header or data"),
        ("0,1,2,3,4,5\n6,7,8,9,10,11\n", "header or data"),
        ("plot,10,20,30\noat,9,8,7\noat,7,6,5\n", "header or data"),
        ("2,4,5\n0.3,0.2,0.4\n", "header or data"),
        ("grass,,\nroof,0.5,0.2\n", "Line 1 .* title or data"),
        ("name,a,b\nx,1,2\n#12,3\ny,4,5\n", "Line 3 .* 2 cells"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "Line 3 .* 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 .* 3 cells"),
        ("a,b,c\n1,2,3,4\n5,6,7,8\n", "Line 1 .* names 3 columns"),
        ('a,b\n1,2\n3,"4\n5,6\n', "Line 3 .* quotation"),
        ("a\tb\n1,234\t5\n", "Line 2 .*'1,234' may be 1234"),
        ("a;b\n987;5\n1.234;5\n", "Line 3 .*'1.234' may be 1234"),
        (".4,.41,.45,.6,.61,.9\n.3,.1,.3,.1,.3,.1\n", "header or data"),
    ],
)
def test_read_text_frame_reports_invalid_or_ambiguous_table(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_read_text_frame_rejects_non_utf8_encoding(read, encoding):
    with pytest.raises(InputError, match="UTF-8"):
        read("name,x\nété,1\n", encoding)


def test_read_text_frame_rejects_directory_and_oversized_file(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is a directory"):
        read_text_frame(tmp_path)
    monkeypatch.setattr(table_csv, "_MAX_TABLE_BYTES", 10)
    with pytest.raises(InputError, match="at most"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("start", "file_type"),
    [
        (b"II*\0", "a TIFF image"),
        (b"PK\x03\x04 xl/workbook.xml", "an Excel workbook"),
        (b"<!DOCTYPE html>", "a web page"),
        (bytes(range(256)), "a binary file"),
    ],
)
def test_readers_report_non_text_file_type(tmp_path, start, file_type):
    (tmp_path / "a.csv").write_bytes(start + b"\xff" * 40)
    for read in (md.read_samples, md.read_bags, md.read_spectra):
        with pytest.raises(InputError, match=f"is {file_type}"):
            read(tmp_path / "a.csv")


def test_iter_text_blocks_splits_at_row_boundaries(tmp_path, parser):
    rng = np.random.default_rng(0)
    words = ["plain", "a,b", 'say "hi"', "two\nlines", "cr\r\nlf", '5" pipe', "é"]
    rows = [[rng.choice(words), float(rng.normal())] for _ in range(60)]
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["name", "x"], *rows])
        file.write('6" nail,1.5\r\n\r\n7" nail,2.5')  # quotation marks inside unquoted cells
    layout = detect_table_layout(str(tmp_path / "a.csv"))
    for size in (1, 7, 64, 333, 10**6):
        blocks = list(table_csv.iter_text_blocks(layout, size))
        parsed = [table_csv.parse_text_block(layout, *block, [1], [0]) for block in blocks]
        actual = [[*row] for x, cells in parsed for row in zip(cells[0].to_pylist(), x[:, 0], strict=True)]
        assert actual == [*rows, ['6" nail', 1.5], ['7" nail', 2.5]]
        last = (
            table_csv.get_line_number(layout, blocks[-1][0])
            + table_csv.split_data_rows(layout, *blocks[-1])[-1].lines.start
        )
        assert last == len((tmp_path / "a.csv").read_bytes().splitlines())


def test_get_numeric_column_reports_invalid_cell(read):
    frame = read("x,y\n1,2\n\n3,1_0\n")
    assert get_numeric_column(frame, "x").tolist() == [1, 3]
    with pytest.raises(InputError, match=r"Line 4 .*'1_0' in column 'y'"):
        get_numeric_column(frame, "y")


def test_find_column_index_matches_name_alias_or_index():
    names = ["Bag ID", "Class", "450"]
    assert find_column_index(names, " bag_id ") == 0
    assert find_column_index(names, None, ["label", "class"]) == 1
    assert (
        find_column_index(names, "450") == find_column_index(names, "-1") == find_column_index(names, 2) == 2
    )
    with pytest.raises(InputError, match="'Bag ID', 'Class', '450'"):
        find_column_index(names, "lat")
    with pytest.raises(InputError, match="2 columns"):
        find_column_index(["a", "a"], "a")


def test_write_csv_escapes_formulas_reversibly(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "'=d", '<b>"e",\nf</b>']
    frame = pd.DataFrame({"=name": names, "value": -np.arange(1, 7) / 3})
    write_csv(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("'=name,value\n'=1+1,-0.333")
    pd.testing.assert_frame_equal(read_text_frame(tmp_path / "out.csv").reset_index(drop=True), frame)
    with pytest.raises(StoreError, match="already exists"):
        write_csv(frame, tmp_path / "out.csv")


def test_read_text_frame_reads_real_tables(shared_data):
    truth = read_text_frame(shared_data / "scenes/MUUFL_Gulfport_GroundTruth.csv")
    assert truth.shape == (64, 11)
    assert get_numeric_column(truth, "Targets_UTMx")[1] == 294725.1667
    assert read_text_frame(shared_data / "formats/library/library_berlin.csv").shape == (75, 4)


@pytest.mark.parametrize("names", [[0, 1, 2], [1, 2, 3]])
def test_read_samples_requires_header_option_for_column_numbers_above_integers(tmp_path, names):
    rows = [[510, 620, 330], names, [540, 350, 460]]
    pd.DataFrame(rows, columns=names).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=r"Line 1 .*header=True or header=False \(--header"):
        md.read_samples(path)
    assert md.read_samples(path, header=True).X.to_numpy().tolist() == rows
    assert md.read_samples(path, header=False).X.to_numpy().tolist() == [names, *rows]
    with pytest.raises(InputError, match="header must be True, False or None; got 0"):
        md.read_samples(path, header=0)


def test_read_bags_applies_header_option(tmp_path):
    (path := tmp_path / "a.csv").write_text("0,1,2\n1,2,40\n1,2,50\n")
    assert md.read_bags(path, header=False).sizes.tolist() == [1, 2]
    assert md.read_bags(path, header=True, label=0, bag=1).sizes.tolist() == [2]


@pytest.mark.parametrize("header", ["name,a,b\nfirst,1,5\n", "first,1,5\n", ""])
def test_read_samples_requires_comments_option_for_commented_valid_row(tmp_path, header):
    (path := tmp_path / "a.csv").write_text(f'{header}# of trees,7,4\nlast,9,2\n"# quoted",8,3\n')
    with pytest.raises(InputError, match=r"'# of trees,7,4'.*comments=True"):
        md.read_samples(path)
    first = [1] if header else []
    assert md.read_samples(path, comments=True).X[:, 0].to_numpy().tolist() == [*first, 9, 8]
    assert md.read_samples(path, comments=False).X[:, 0].to_numpy().tolist() == [*first, 7, 9, 8]


@pytest.mark.parametrize("name", ["@second", "#2", "%cover"])
def test_read_samples_keeps_prefixed_row_with_missing_values(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"name,a,b\nfirst,1,1\n{name},,\nthird,3,4\n")
    np.testing.assert_array_equal(md.read_samples(tmp_path / "a.csv").X, [[1, 1], [np.nan, np.nan], [3, 4]])


def test_read_samples_skips_comments_in_numeric_column(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,1\n# 7,4\n#checked,\n3,4\n")
    np.testing.assert_array_equal(md.read_samples(tmp_path / "a.csv").X, [[1, 1], [3, 4]])


@pytest.mark.parametrize(
    "notes",
    [
        ["#aa6633", "210,180,7", "blue"],
        ["210,180,140", "210,180,7", "0,0,255"],
        ["1.2.3", "1.2.4", "2.0.0"],
        ["wet", "7", "dry"],
    ],
)
def test_read_samples_treats_text_column_with_numerals_as_metadata(tmp_path, notes):
    pd.DataFrame({"note": notes, "a": [21, 32, 4]}).to_csv(tmp_path / "a.csv", index=False)
    table = md.read_samples(tmp_path / "a.csv")
    assert (table.feature_names, table.metadata["note"].tolist()) == (["a"], notes)


@pytest.mark.parametrize("cells", [["n.d.", "n.d.", "0.4"], ["1,234,567", "2,345,678", "3,456,789"]])
def test_read_samples_reports_numeric_column_with_invalid_cells(tmp_path, cells):
    pd.DataFrame({"b": cells, "a": [21, 32, 4]}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="column 'b' is not a number"):
        md.read_samples(tmp_path / "a.csv")


def test_read_text_frame_keeps_codes_that_are_equal_as_floats(read):
    assert read("code,x\n1.1,1\n1.10,2\n")["code"].tolist() == ["1.1", "1.10"]
