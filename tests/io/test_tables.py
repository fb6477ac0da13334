"""Tables of file names."""

import json

import numpy as np
import pytest
from helpers import read, save

from coarsefine import CoarsefineError

NAMES = ["a 1", "b", "é", "d"]


@pytest.fixture
def table(tmp_path):
    for number, name in enumerate(NAMES):
        save(tmp_path / f"img/{name}.png", np.full((8, 8), number, np.uint8))

    def load(text, encoding="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        data = read(tmp_path / "t.csv", val_fraction=0, **options)
        order = data.train[0][:, 0, 0, 0].argsort()
        names = data.description.class_names
        return [names[y] if names else y.tolist() for y in data.train[1][order]]

    return load


def rows(form, values):
    return "".join(form.format(*pair) for pair in zip(NAMES, values, strict=True))


@pytest.mark.parametrize(
    ("head", "form", "encoding"),
    [
        ("file,label\n", "img/{}.png,{}\n", "utf-8"),
        ("FILE;Label\r\n", "img\\{}.PNG;{}\r\n", "utf-8-sig"),
        ("Pets, spring\n\n,,\nid,Class,\n", "{},{},\n,,\n", "utf-8"),
        ("sep=;\nlabel;path\n", '{1}; "C:\\My data\\img\\{0}.png"\n', "utf-8"),
        ("file\tlabel\n", "{}.png\t{}\n", "utf-16"),
        ("", "./img/{}.png,{}\n", "utf-8"),
        ("file,width,note,label\n", "{}.png,8,fine,{}\n", "utf-8"),
        ("file,label,label_confidence\n", "{}.png,{},0.9\n", "utf-8"),
    ],
)
@pytest.mark.parametrize("labels", [["cat", "dog", "dog", "cat"], ["1", "2", "2", "1"]])
def test_every_way_of_saving_a_table_reads_the_same(table, head, form, encoding, labels):
    assert table(head + rows(form, labels), encoding) == labels


@pytest.mark.parametrize(
    ("form", "cells"),
    [
        ("{}.png,{}\n", ["0.5", "-2", "1234.25", "1e-1"]),
        ("{}.png;{}\n", ["0,5", "−2", "1.234,25", "1E-1"]),
        ('{}.png,"{}"\n', ["0,50", "-2,00", "1 234,25", ",1"]),
    ],
)
def test_numbers_in_any_locale(table, form, cells):
    found = table(form.format("file", "mass").replace(".png", "") + rows(form, cells))
    np.testing.assert_allclose(found, [[0.5], [-2], [1234.25], [0.1]], rtol=1e-6)


def test_a_decimal_comma_before_a_path_is_no_delimiter(table):
    text = "mass;file\n" + rows("{1},5;C:\\data\\img\\{0}.png\n", range(4))
    assert table(text) == [[n + 0.5] for n in range(4)]


def test_several_targets(table):
    text = "PatientID,file,x,y\n" + rows("7,{}.png,{},0.5\n", range(4))
    assert table(text) == [[n, 0.5] for n in range(4)]
    assert table(text, target_key="Y, x") == [[0.5, n] for n in range(4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file;m\n" + rows("{}.png;{}\n", ["1,234", "2", "3", "4"]), "Line 2.*thousands"),
        ("file;m\n" + rows("{}.png;{}\n", ["1,5", "2,5", "3.5", "4,5"]), "Line 4.*'3.5'"),
        ("file,m\n" + rows("{}.png,{}\n", ["1.5", "2,5", "3", "4"]), "Line 3.*more than 2 cells"),
        ("file,m\n" + rows("{}.png,{}\n", ["1.5", "n/a", "3", "4"]), "Line 3.*no value"),
        ("f,x,y\n" + rows("{}.png,1,{}\n", ["#DIV/0!", 2, 3, 4]), "Line 2.*not a number"),
        ("file,age\n" + rows("{}.png,{}\n", [31, 45, 52, 8]), "--task classify or --task regress"),
        ("file,pet\n" + rows("{}.png,{}\n", ["Cat", "cat", "dog", "dog"]), "'Cat' and 'cat'"),
        ("gone.png,x\n" + rows("{}.png,{}\n", "xyxy"), "Line 1.*gone.png"),
        (rows("{}.png,{}\n", "xyxy") + "other/b.png,x\n", "Line 5.*other/b.png"),
        (rows("{}.png,{}\n", "xyxy") + "B.png,x\n", "line 2.*line 5"),
        ("file,pet,owner\n" + rows("{0}.png,{1},{1}z\n", "xyxy"), "--target-key"),
        ("id,label\ngone,x\n" + rows("{},{}\n", "xyxy"), "Line 2.*gone"),
        ("f,m,set\n" + rows("{}.png,{}\n", ["x,train", "y,train", "z,val", "x,val"]), "'z' has no"),
        ("x,y\n1,2\n", "No column"),
    ],
)
def test_a_doubtful_table_is_refused(table, text, message):
    with pytest.raises(CoarsefineError, match=message):
        table(text)


def test_splits_from_a_column_or_from_two_tables(table, tmp_path):
    table("file,label,Split\n" + rows("{}.png,{}\n", ["a,train", "b,Train", "b,valid", "a,valid"]))
    due = read(tmp_path)
    (tmp_path / "t.csv").unlink()
    (tmp_path / "train.csv").write_text("a 1.png,a\nb.png,b")
    (tmp_path / "val.tsv").write_text("é.png\tb\nd.png\ta", "utf-8")
    found = read(tmp_path)
    np.testing.assert_equal((found.train, found.val), (due.train, due.val))
    assert found.val[1].tolist() == [0, 1]
    (tmp_path / "train.csv").write_text("file,label\na 1.png,a\nb.png,b")
    (tmp_path / "val.tsv").write_text("file,label,split\né.png,b,train\nd.png,a,train", "utf-8")
    np.testing.assert_equal(read(tmp_path).val, due.val)


def test_a_row_counter_is_no_column_of_files(tmp_path):
    for number in range(4):
        save(tmp_path / f"images/{number}.png", np.full((8, 8), number, np.uint8))
    (tmp_path / "labels.csv").write_text(",id,label\n0,3,b\n1,0,a\n2,2,b\n3,1,a\n")
    assert read(tmp_path, val_fraction=0).train[1].tolist() == [0, 0, 1, 1]
    (tmp_path / "labels.csv").write_text("n,file,label\n0,3.png,b\n1,0.png,a\n2,2.png,b\n3,l.png,a")
    with pytest.raises(CoarsefineError, match=r"Line 5.*l\.png"):
        read(tmp_path)


def test_labels_from_one_come_back_as_they_were_given(run, tmp_path):
    for number in range(12):
        save(tmp_path / f"img/{number}.png", np.full((16, 16), 200 * (number % 2), np.uint8))
    (tmp_path / "t.csv").write_text("".join(f"{n}.png,{1 + n % 2}\n" for n in range(12)))
    run("train img --targets t.csv --steps 20 --method plain --evaluations 1 --out r")
    assert json.loads(run("evaluate r t.csv --json"))["metrics"]["accuracy"] == 1
    run("predict r img/3.png --out p.csv")
    assert "3.png,2," in (tmp_path / "p.csv").read_text()
