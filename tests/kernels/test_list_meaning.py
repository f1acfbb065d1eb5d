"""A list means what its writer meant, or the error names the line. Nothing in it is left out without a note."""

import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilegauge import Matmul, TilegaugeError
from tilegauge.core.files import read_text
from tilegauge.frontends.lists.reader import read_list

pytestmark = pytest.mark.fast

CONV = "in_h,in_c,out_c,kernel_h,{}\n9,4,4,3,{}\n"
MATMUL = "m,n,k,{}\n2,3,4,{}\n"


def read(text, encoding="utf-8"):
    """Returns the problems, and the notes as one text."""
    Path("list.csv").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(record=True, action="always") as notes:
        return read_list(Path("list.csv"), {}), "\n".join(str(note.message) for note in notes)


@pytest.mark.parametrize(
    ("template", "title", "cell", "field"),
    [
        (CONV, "stride", "2", "stride_h"),
        (CONV, "Strides", "2x2", "stride_h"),
        (CONV, "padding", "1", "pad_h"),
        (CONV, "padding", "same", "pad_h"),
        (CONV, "pw", "1", "pad_w"),
        (CONV, "dil", "2", "dilation_h"),
        (CONV, "num_groups", "2", "groups"),
        (CONV, "G", "2", "groups"),
        (CONV, "N", "8", "batch"),
        (CONV, "data format", "NCHW", "layout"),
        (MATMUL, "batchsize", "8", "batch"),
        (MATMUL, "B", "8", "batch"),
        (MATMUL, "bacth", "8", "batch"),
        (MATMUL, "dtpye", "f16", "dtype"),
        (MATMUL, "out_dtype", "f32", "result_dtype"),
        (MATMUL, "precision", "fp16", "dtype"),
        (MATMUL, "transposeB", "TRUE", "trans_b"),
        (MATMUL, "a_t", "1", "trans_a"),
        (MATMUL, "layout", "TN", "trans_a"),
        (MATMUL, "trans", "NT", "trans_a"),
        (MATMUL, "activation", "relu", "epilogue"),
    ],
)
def test_a_near_miss_of_a_column_is_an_error(template, title, cell, field):
    column = title.lower().replace(" ", "_")
    with pytest.raises(TilegaugeError, match=rf"list.csv, line 2: column {column} .* did you mean {field}\?"):
        read(template.format(title, cell))


@pytest.mark.parametrize("title", ["transb", "TransB", "trans-b", "Trans.B"])
def test_case_and_gaps_in_a_title_do_not_matter(title):
    assert read(MATMUL.format(title, 1)) == ([Matmul(m=2, n=3, k=4, trans_b=1)], "")


@pytest.mark.parametrize(
    ("title", "cell"),
    [("owner", "me"), ("type", "encoder"), ("time_ms", "3"), ("count", "12"), ("stride", "2"), ("in_h", "7")],
)
def test_any_other_column_is_named_in_a_note(title, cell):
    problems, notes = read(MATMUL.format(title, cell))
    assert problems == [Matmul(m=2, n=3, k=4)] and f"{title} (line 2)" in notes


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('a,1,2,3,"to do\nb,4,5,6,\n', "line 2: a quote is not closed"),
        ('a,1,2,3,\nb,4,5,6,"last', "line 3: a quote is not closed"),
        ('a,1,2,3,"to do\nb,4,5,6,"done"\n', "line 2: a quote is not closed"),
        ('a,1,2,3,"to do\nb,4,5,6,a disk of 5"\n', "line 2: a quote is not closed"),
        ("a,1,024,8,16\n", "line 2: 1,024 looks like one number"),
        ("a,8,2,560,16\n", "line 2: 2,560 looks like one number"),
        ('a,1,2,3,"two\nlines"\nb,x,5,6\n', "line 4: column m"),
    ],
)
def test_rows_that_could_be_misread_are_errors(rows, message):
    with pytest.raises(TilegaugeError, match=message):
        read(f"name,m,n,k,notes\n{rows}")


@pytest.mark.parametrize(
    ("text", "names", "note"),
    [
        ("name,m,n,k\na,1,2,3\nb,2,3,4\nsum,8,8,8\n", ["a", "b", "sum"], ""),
        ("name,m,n,k\nsum,8,8,8\n", ["sum"], ""),
        ("name,m,n,k\na,1,2,3\nb,2,3,4\nSum,3,5,7\n", ["a", "b"], "line 4: it is a total"),
        ("name,m,n,k\na,1,2,3\nTotal,,,\n", ["a"], "line 3: it is a total"),
        ("name,m,n,k\n#1 layer,1,2,3\na,1,2,3\n", ["a"], "line 2: it is a comment"),
        ('name,m,n,k\n"#1 layer" ,1,2,3\n# the "big,"one\na,1,2,3\n', ["#1 layer", "a"], ""),
        ("name,m,n,k,patch,batch_norm,batch_ms\na,1,2,3,16,1,7\n", ["a"], "batch_norm (line 2), patch (line 2)"),
        ('name,m,n,k,notes\na,1,2,3,"tried\n16, 32, 64"\nb,1,2,3,\n', ["a", "b"], "notes (line 2)"),
        ("#,name,m,n,k\n1,a,1,2,3\n", ["a"], "# (line 2)"),
        ("name,op,\uff2d,n,k\na,\uff4datmul,1,2,3\n", ["a"], ""),
        ("# name,m,n,k\na,1,2,3\n", ["a"], ""),
        ("# name,m,n,k,dtype\nname,m,n,k\na,1,2,3\n", ["a"], ""),
        ("z,7,8,9\nname,m,n,k\na,1,2,3\n", ["a"], "line 1: it stands above the header"),
        ("name,m,n,k,by\n,,,,me\na,1,2,3\n", ["a"], "line 2: it has nothing in the columns"),
        ("| name | m | n | k |\n|---|---|---|---|\n| a | 1 | 2 | 3 |\n", ["a"], ""),
        ("name,m,n,k,status,median_ns\n#1,1,2,3,ok,5\n", ["#1"], ""),
        ('--dir=BWD_D 2x2:2x2\n--reset 2x2:2x2n"a"\n', ["a"], "line 1: only forward"),
    ],
)
def test_a_row_is_kept_or_noted(text, names, note):
    problems, notes = read(text)
    assert [problem.name for problem in problems] == names and note in notes and bool(notes) == bool(note)


def test_miopens_other_commands_are_noted_and_its_misspelled_flags_refused():
    problems, notes = read("MIOpenDriver conv -n 2\nMIOpenDriver pool -n 2\nMIOpenDriver bnorm -n 2\n")
    assert len(problems) == 1 and "lines 2, 3: it is no convolution" in notes
    with pytest.raises(TilegaugeError, match="line 1: there is no --batchsze; did you mean --batchsize"):
        read("conv --batchsze 2\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_names_are_as_written(encoding):
    names = ["é é é", "Q\N{MULTIPLICATION SIGN}K", "€", "Größe", *["q→k", "Δ", "层"] * (encoding != "cp1252")]
    for name in names:
        for text in (f"name,m,n,k\n{name},1,2,3\n", f"m\tn\tk\tname\r1\t2\t3\t{name}"):
            assert read(text, encoding)[0] == [Matmul(m=1, n=2, k=3, name=name)]


@settings(max_examples=200)
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"), max_size=6))
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path_factory, name):
    (path := tmp_path_factory.getbasetemp() / "short.csv").write_text(text := f"name,m\n{name},1\n", "utf-8")
    assert read_text(path) == text


def test_bytes_that_are_no_text_are_refused():
    Path("list.csv").write_bytes(b"name,m\n\x81\x8d,1\n")
    with pytest.raises(TilegaugeError, match="is not text"):
        read_list(Path("list.csv"), {})
