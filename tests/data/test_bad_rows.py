"""The budget of bad rows: one row never ends a run for good, and none is lost in silence."""

import argparse
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muon_optax.cli import peek
from muon_optax.data import DataError, FileFormat, HFStream, Source, token_batches
from muon_optax.data.formats import decoding
from tests.data.helpers import assert_same, documents, recipe, take, texts_of, through_json, write

HEADS = {"txt": b"", "jsonl": b"", "json": b"", "csv": b"id,text\n", "tsv": b"id\ttext\n"}
GOOD = {"txt": b"%s", "jsonl": b'{"text": "%s"}', "csv": b"1,%s", "tsv": b"1\t%s"}
GOOD["json"] = GOOD["jsonl"]
LONG = b"x" * 5000
BAD = {
    "txt": [b"a\xff", b"a\0b", LONG],
    "jsonl": [b'{"text": "cut', b'{"text": ', b"17", b'{"text": "\xff"}', b'{"text": "%s"}' % LONG],
    "csv": [b"1,a,b", b'1,"open', b'1,"a"b', b"1,\xff", b"1," + LONG, b"1"],
    "tsv": [b"1\ta\tb", b'1\t"Hi," he said', b"1\ta\0b"],
}
BAD["jsonl"] += [b'"text": "lost its brace"}', b"[INFO] from a log", b"2024-01-01 from a log"]
BAD["json"] = BAD["jsonl"]


@pytest.fixture(autouse=True)
def small_limit(small_requests, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_DOCUMENT", 3000)


def save(path, lines):
    """Texts become good rows, and bytes are written as they are."""
    kind = path.suffix[1:]
    rows = [line if isinstance(line, bytes) else GOOD[kind] % line.encode() for line in lines]
    path.write_bytes(HEADS[kind] + b"\n".join(rows) + b"\n")
    return path


@pytest.mark.parametrize(
    ("kind", "bad"), [(k, bad) for k in BAD for bad in BAD[k]], ids=lambda value: repr(value)[:20]
)
@pytest.mark.parametrize("columns", [None, "text"])
def test_a_bad_row_stops_until_a_resume_raises_the_budget(tmp_path, caplog, kind, bad, columns):
    path = save(tmp_path / f"a.{kind}", ["a", bad, "b", "c"])
    rows, seen = iter(HFStream(path, columns=columns)), []
    with pytest.raises(DataError, match=rf"a\.{kind}, (line|row) \d: .*max_bad_rows"):
        seen.extend(rows)
    resumed = iter(HFStream(path, columns=columns, max_bad_rows=1))
    resumed.set_state(through_json(rows.get_state()))
    assert texts_of([*seen, *resumed]) == ["a", "b", "c"]
    assert resumed.bad_rows == 1
    assert caplog.text.count("It is left out") == 1
    assert f"a.{kind}, " in caplog.text


def test_the_count_is_in_the_state_and_starts_anew_each_epoch(tmp_path, caplog):
    path = save(tmp_path / "a.jsonl", [b"{", "a", b"{", "b"])
    rows = iter(HFStream(path, max_bad_rows=1))
    next(rows)
    resumed = iter(HFStream(path, max_bad_rows=1))
    resumed.set_state(through_json(rows.get_state()))
    with pytest.raises(DataError, match="line 3"):
        next(resumed)
    caplog.clear()
    assert texts_of(HFStream(path, columns="text", max_bad_rows=2, epochs=3)) == ["a", "b"] * 3
    assert [r.getMessage().split(": ")[0] for r in caplog.records] == [
        f"{path}, line {line}" for line in (1, 3)
    ]


@given(
    st.sampled_from(list(BAD)), st.lists(st.booleans(), max_size=12), st.integers(1, 3), st.data()
)
def test_readers_get_every_good_row_once_and_count_every_bad_one_once(
    tmp_path_factory, kind, spoiled, readers, data
):
    # Two stray quotes would close each other, and a bad line would mend a JSON value left open.
    # In `.json`, a line that starts no object goes with the bad row before it.
    unfit = (b'1,"open', b'{"text": ', b"17")
    fit = [x for x in BAD[kind] if x not in unfit and (kind != "json" or x.startswith(b"{"))]
    kinds = st.sampled_from(fit)
    lines = [data.draw(kinds) if bad else f"row {i}" for i, bad in enumerate(spoiled)]
    path = save(tmp_path_factory.mktemp("bad") / f"a.{kind}", lines)
    parts = [
        iter(HFStream(path, reader=r, readers=readers, max_bad_rows=99)) for r in range(readers)
    ]
    good = [line for line in lines if isinstance(line, str)]
    assert sorted(texts_of(itertools.chain(*parts))) == sorted(good)
    assert sum(part.bad_rows for part in parts) == sum(spoiled)


def test_paragraphs_documents_and_parquet_values_can_be_bad_too(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\nb\n\nc\n\xff\nd\n\n" + b"x\n" * 2000 + b"\ne\n")
    (tmp_path / "b.txt").write_bytes(b"f")
    for sample_by, texts in (("paragraph", ["a\nb", "e", "f"]), ("document", ["f"])):
        format = FileFormat(sample_by=sample_by)
        assert texts_of(HFStream(tmp_path / "*", format=format, max_bad_rows=2)) == texts
    column = pa.array([b"a", b"b", b"\xff", b"c"]).view(pa.string())
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet")
    assert texts_of(HFStream(tmp_path / "a.parquet", max_bad_rows=1)) == ["a", "b", "c"]


def test_no_budget_covers_damage_that_hides_where_the_next_row_is(tmp_path):
    (tmp_path / "a.json").write_text('[{"text": "a"}, {"text": b},\n{"text": "c"}]')
    with pytest.raises(DataError, match="line 1: invalid JSON"):
        list(HFStream(tmp_path / "a.json", max_bad_rows=9))


def test_a_row_that_is_left_open_is_logged_with_its_own_line(tmp_path, caplog):
    path = save(tmp_path / "a.json", ["a", b'{"text": "x"', "b"])
    assert texts_of(HFStream(path, max_bad_rows=1)) == ["a", "b"]
    assert "The row begins on line 2" in caplog.text


def test_a_stray_line_before_a_list_costs_none_of_its_rows(tmp_path):
    (tmp_path / "a.json").write_text("// note\n" + json.dumps([{"text": "a"}] * 2, indent=2))
    assert texts_of(HFStream(tmp_path / "a.json", max_bad_rows=1)) == ["a", "a"]


def test_a_training_run_goes_on_as_if_the_bad_rows_were_not_there(tmp_path):
    texts = documents(60)
    bad = [b"{", json.dumps({"text": 17}).encode()]
    path = str(save(tmp_path / "a.jsonl", [*texts[:40], *bad, *texts[40:]]))

    def batches(source):
        data = recipe(source, readers=1, shuffle_window=128)
        return iter(token_batches(data, batch_size=2, seq_len=32))

    stopped, seen = batches(Source(path)), []
    with pytest.raises(DataError, match="line 41"):
        seen.extend(stopped)
    resumed = batches(Source(path, max_bad_rows=2))
    resumed.set_state(through_json(stopped.get_state()))
    clean = batches(write(tmp_path / "clean.jsonl", texts))
    assert seen
    assert_same(seen + take(resumed, 40), take(clean, len(seen) + 40))


def test_columns_are_found_behind_any_number_of_bad_rows(tmp_path):
    path = save(tmp_path / "a.jsonl", [b"{"] * 1001 + [b'{"body": "a"}'])
    with pytest.raises(DataError, match=r"no column 'text'\. It has: 'body'"):
        list(HFStream(path, columns="text", max_bad_rows=1001))


def test_peek_skips_bad_rows_and_prints_half_a_surrogate_pair(tmp_path, capsys):
    path = save(tmp_path / "a.jsonl", [b"{", r"a\ud83db"])
    peek.add_arguments(parser := argparse.ArgumentParser())
    peek.run(parser.parse_args([str(path), "--max-bad-rows", "1"]))
    assert capsys.readouterr().out == '{"text": "a\\ud83db"}\n'
