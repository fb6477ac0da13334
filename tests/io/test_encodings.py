"""Tables and configs read the same in each encoding that people save them in."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coarsefine as cf
from coarsefine.cli.parsing import parse
from coarsefine.io.tables.cells import read_text

WESTERN = ["a.png", "é", "Müller.png", "ß", "œuf", "€5", "°C±µ²", "ÉÈÀÇ", "§§###!!", "1,5"]
OTHER = ["猫.png", "кот", "😀", "−2"]


@given(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.data())
def test_a_table_is_decoded_as_it_was_encoded(tmp_path, encoding, data):
    cells = st.sampled_from(WESTERN if encoding == "cp1252" else WESTERN + OTHER)
    rows = data.draw(st.lists(st.tuples(cells, cells), min_size=1, max_size=30))
    text = "".join(f"{name};{label}\r\n" for name, label in rows)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert read_text(tmp_path / "t.csv") == text
    assert bool(warned) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_one_accent_at_the_end_of_a_long_table_is_kept(tmp_path, encoding):
    text = "a.png,cat\n" * 1_100_000 + "é.png,dog\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t.csv")[-20:] == text[-20:]


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("、.png,猫\n".encode("shift_jis"))
    with pytest.raises(cf.CoarsefineError, match="Save it as UTF-8"):
        read_text(tmp_path / "t.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_decoded_as_it_was_encoded(tmp_path, encoding):
    text = "out: 2030-01-01\r\nmetric: é\r\ntries: [{lr: 1e-3}]  # Für später\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    options = parse("compare", ["data", "--config", str(tmp_path / "c.yaml")])[1]
    assert options == {"out": "2030-01-01", "metric": "é", "tries": [{"lr": 0.001}]}


def test_a_cell_that_names_an_encoding_is_only_text(tmp_path):
    text = "file,note\né.png,encoding: windows-1252\n"
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_text(tmp_path / "t.csv") == text
