import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.errors import InputError
from clawfleet.training.dataset import read_list, read_lists

HEAD = "rel_pkl,source_chunk_idx,height\n"
CLEAN = HEAD + "A/b c.pkl,3,0.5\nA/é.pkl,0,-1\n"


def read(folder, text):
    (folder / "sit.csv").write_bytes(text.encode())
    found = read_list(folder / "sit.csv")
    return found.clips, found.chunks, {name: column.tolist() for name, column in found.columns.items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("height", "Target_H_Raw").replace(",3,", ",3.0,"),
        CLEAN.replace("/", "\\").replace(".pkl", "_poses.npz"),
        'note,height,source_chunk_idx,rel_pkl\n"a, b",5e-1,3,"A/b c.pkl"\n,-1,0,./A/é\n',
    ],
)
def test_a_list_as_people_save_it_reads_as_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == (["A/b c", "A/é"], [3, 0], {"height": [0.5, -1]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "column rel_pkl: missing"),
        ("My list\n" + CLEAN, "column rel_pkl: missing; the first line must name the columns"),
        (HEAD + 'a,1,"0,5"\n', "line 2: height: expected a number, found '0,5'"),
        (HEAD.replace("\n", ",target_h_raw\n"), "column height: given twice"),
        (HEAD + "a,1,0,5\n", "line 2: expected 3 cells, found 4"),
        (HEAD + "a,-1,0\n", "line 2: source_chunk_idx: expected a whole number from 0, found '-1'"),
        (HEAD + "a,1.5,0\n", "line 2: source_chunk_idx: expected a whole"),
        (HEAD + "a,1,0\n\na,2,\n", "line 4: height: expected a number, found ''"),
        (HEAD + "a,1,0\na,2,nan\n", "line 3: height: expected a number"),
    ],
)
def test_a_bad_list_names_its_line_and_column(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"skill list .*sit.csv: {cause}"):
        read(tmp_path, text)


def test_the_releases_stop_is_stand_and_no_skill_has_two_lists(tmp_path):
    (tmp_path / "stop.csv").write_text(CLEAN)
    (tmp_path / "._stop.csv").write_bytes(b"\xff")
    assert list(read_lists(tmp_path)) == ["stand"]
    (tmp_path / "Stand.CSV").write_text(CLEAN)
    with pytest.raises(InputError, match="also lists the chunks of stand"):
        read_lists(tmp_path)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.text('ab ,"é'), st.integers(0, 10**6), st.floats(-1e6, 1e6)), min_size=1, max_size=5),
    st.text(',"\n a1.-\0', max_size=20),
)
def test_what_a_csv_writer_wrote_is_read_and_anything_else_is_read_or_refused(tmp_path_factory, rows, junk):
    folder = tmp_path_factory.mktemp("list")
    with (folder / "rows").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows((f"x{clip}.pkl", *rest) for clip, *rest in rows)
    clips, chunks, heights = map(list, zip(*rows, strict=True))
    text = HEAD + (folder / "rows").read_text(encoding="utf-8")
    assert read(folder, text) == ([f"x{clip}" for clip in clips], chunks, {"height": heights})
    try:
        assert read(folder, text + junk)[1][: len(rows)] == chunks
    except InputError as error:
        assert "line" in str(error)
