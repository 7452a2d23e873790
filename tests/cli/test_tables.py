"""CSV files as people save them give the same numbers, or a message that names the cause."""

import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from convgrad.cli.formats import tables
from convgrad.cli.formats.contents import Choices, Contents

BODY = "1.5,-2.25\n1234.5,4\n0.125,7e-3\n"
VALUES = [[1.5, -2.25], [1234.5, 4], [0.125, 0.007]]
GERMAN = BODY.replace(",", ";").replace(".", ",")


def read(text, said=None, **choices):
    data = text.encode() if isinstance(text, str) else text
    return tables.read(data, Choices(([] if said is None else said).append, **choices))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "µ,b\n" + BODY,
        "µ,b\r\n" + BODY.replace("\n", "\r\n"),
        "µ,b\r" + BODY.replace("\n", "\r"),
        "µ;b\n" + GERMAN,
        "sep=;\nµ;b\n" + GERMAN.replace("1234", "1.234"),
        "µ\tb\n" + GERMAN.replace(";", "\t"),
        "µ b\n" + GERMAN.replace(";", " "),
        "  µ   b\n" + BODY.replace(",", "   "),
        "µ|b\n" + BODY.replace(",", "|"),
        "µ,\tb\n" + BODY.replace(",", ",\t"),
        '"µ","b"\n' + BODY.replace("1234.5", '"1,234.5"'),
        "Run 3; rig B, day 2, cold\n\nµ,b\n" + BODY,
        "Results,\n,\nµ,b\n" + BODY + ",\n\n",
        "µ,b\n" + BODY.replace("\n", "\n\n"),
        "µ,b,\n" + BODY.replace("\n", ",\n"),
        ",µ,b\n," + BODY.strip().replace("\n", "\n,"),
        "# made by savetxt\n# µ,b\n" + BODY,
        "µ,b\nV,mA\n" + BODY,
        "µ,b\n" + BODY.replace("\n", "\nµ,b\n", 1),
    ],
)
def test_ways_to_save_one_table(text, encoding):
    table = read(text.encode(encoding))
    assert_array_equal(table.values, VALUES)
    assert (table.header[0], table.axes, table.copied) == (["µ", "b"], "TC", {})


@pytest.mark.parametrize(
    ("text", "choices", "values", "axes"),
    [
        (BODY, {}, VALUES, ""),
        ("Cells, day 3\n1,2,3\n4,5,6", {}, [[1, 2, 3], [4, 5, 6]], ""),
        ("0.25,0.5,0.25", {}, [[0.25, 0.5, 0.25]], ""),
        ("level\n1.5\nNaN\n-inf", {}, [1.5, np.nan, -np.inf], "T"),
        ('"1,5"\n"2,25"', {}, [1.5, 2.25], "T"),
        ("1,5\n3\n2,25", {"decimal": "comma"}, [1.5, 3, 2.25], "T"),
        ("1,5\n2,25", {"decimal": "point"}, [[1, 5], [2, 25]], ""),
        ("a,b\n1,5\n2,25", {}, [[1, 5], [2, 25]], "TC"),
        ("1.200;3\n4;5", {"decimal": "comma"}, [[1200, 3], [4, 5]], ""),
        ("1.200\n3.125", {}, [1.2, 3.125], "T"),
        ("0,1,2\n5,6,7", {"header_rows": 1}, [[5, 6, 7]], "TC"),
        ("0,1,2\n5,6,7", {"header_rows": 0}, [[0, 1, 2], [5, 6, 7]], ""),
        ("rate,100\na,b\n" + BODY, {"header_rows": 2}, VALUES, "TC"),
        (",0,1\n0,5,6\n1,7,8", {}, [[5, 6], [7, 8]], ""),
        (",0,1\n0,5,6\n1,7,8", {"columns": "0,1"}, [[5, 6], [7, 8]], "TC"),
        ('"","x"\n"1",5\n"2",7', {}, [5, 7], "T"),
        ("Time (s),v\n0,5\n0.5,3", {}, [5, 3], "T"),
        ("t,v\n20,5\n18,3", {}, [[20, 5], [18, 3]], "TC"),
        ("day,site,v\n05.01.2024,Oslo,5\n06.01.2024,Bern,3", {}, [5, 3], "T"),
        ("a,b,c\n1,2,?\n4,5,6", {"columns": "b,1"}, [[1, 2], [4, 5]], "TC"),
    ],
)
def test_other_tables(text, choices, values, axes):
    table = read(text, **choices)
    assert_array_equal(table.values, np.array(values, float), strict=True)
    assert table.axes == axes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n2,25", "line 1: '1,5' .*--decimal comma"),
        ("level\n3\n1,5", "line 3: '1,5' .*--decimal comma"),
        ("level\n1,234.5\n2,345.5", "line 2: .*thousands"),
        ("level\n1 234\n2 345", "line 2: .*thousands"),
        ("1.200;3\n4;5", "line 1: '1.200' .*--decimal"),
        ("900\n1.200", "line 2: '1.200' .*--decimal"),
        ('"1,200",3\n4,5', "line 1: '1,200' .*--decimal"),
        ("1,5;2\n3.5;4", "line 2: '3.5' .*decimal comma"),
        ("0,1,2\n5,6,7", "line 1: .*pandas.*--header-rows 1"),
        ("1,2,3\n4,5\n6,7,8", "line 2, '4,5', has 2 cells"),
        ("a,b\n1,5,2,5\n3,4", "line 3, '3,4', has 2 cells"),
        ("a,b,c\n1.5,2\n3,4", "line 2 has 2 cells, but the header has 3"),
        ("a,b\n1,\n3,4", "line 2: '' marks a missing"),
        ("NA\n1\n2", "line 1: 'NA' marks a missing"),
        ("1\n#N/A\n2", "line 2: '#N/A' marks a missing"),
        ('v\n1\n""\n2', "line 3: .*missing"),
        ("1O.5\n1\n2", "line 1: '1O.5' is not a number"),
        ("about 1.5\n1\n2", "line 1: .*--header-rows 1"),
        ("x,1,2", "line 1: 'x' is not a number"),
        ("a,b\n1,5%\n2,6%", "line 2: '5%' is not a number"),
        ("rate,100\na,b\n" + BODY, "line 1: 'rate' .*--header-rows"),
        ("site,v\nOslo,1\nBern,2\nTotal,3", "line 4: 'Total'"),
        ("1\n1e999", "line 2: .*too large"),
        ("a,b\n", "no numbers"),
        ("1,2,3".encode("utf-16-le"), "NUL"),
    ],
)
def test_doubtful_tables_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("1\n\n2\n3", "line 2 holds no data"),
        ("\n2\n3", "line 1 holds no data"),
        (",0.5,0.25", "empty columns"),
        ("v\n\n2\n3", "line 2 holds no data"),
        ("a,b\n1,2\n,\n0,4", "line 3 holds no data"),
        ("Channel 1\n2\n3", "taken as a title"),
        ("0\n0.5\n2.0", "title that pandas writes"),
        ("0,1\n0.5,1.5\n2.0,0.0", "title that pandas writes"),
        ("0,1,2\n0.5,1.5,3.0\n2.0,0.0,1.0", "title that pandas writes"),
        ("depth,v\n1,5\n2,3\n4,8\n9,0", "'depth' only rises"),
    ],
)
def test_warnings(text, warning):
    read(text, said := [])
    assert len(said) == 1 and warning in said[0]


def test_the_titles_of_pandas_do_not_become_taps():
    with pytest.raises(ValueError, match=r"pandas.*header=False"):
        read("0,1,2\n1,2,1\n2,4,2\n1,2,1", is_kernel=True)
    read("0\n0.25\n0.5\n0.25", said := [], is_kernel=True)
    assert "header=False" in said.pop()
    sobel = read("0,1,2\n-1,0,1\n-2,-1,0", said, is_kernel=True)
    assert sobel.values.tolist() == [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]] and not said


def test_written_text_stays_text_and_numbers_stay_exact(monkeypatch):
    monkeypatch.setattr(tables, "_CELLS", 1)
    values = np.array([[0.1 + 0.2, -5e-324], [np.nan, -np.inf]])
    header, copied = [["=1+1", "@a", "x;=2"]], {1: ["-cmd", "-3"]}
    data = tables.write(Contents(values, header=header, copied=copied), ",")
    rows = list(csv.reader(io.StringIO(data.decode())))
    assert rows[0] == ["'=1+1", "'@a", "x;'=2"]
    assert [row[1] for row in rows[1:]] == ["'-cmd", "-3"]
    assert_array_equal(read(data, columns="1,3").values, values)
