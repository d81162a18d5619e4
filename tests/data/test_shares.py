import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muon_optax.data import HFStream
from muon_optax.data.stream.shares import WHOLE, deal
from tests.data.helpers import texts_of, write_shards


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 50) | st.integers(0, 10**11), min_size=1, max_size=30),
    st.integers(1, 40),
)
def test_shares_tile_every_file_and_are_even(sizes, readers):
    dealt = [deal(sizes, reader, readers) for reader in range(readers)]
    for file in range(len(sizes)):
        parts = [share for shares in dealt for share in shares if share.file == file]
        assert (parts[0].start, parts[-1].end) == (0, WHOLE)
        assert all(a.end == b.start for a, b in itertools.pairwise(parts))
    sizes = [max(size, 1) for size in sizes]
    for shares in dealt:
        load = sum(sizes[s.file] * (s.end - s.start) / WHOLE for s in shares)
        assert 0.899 <= load / (sum(sizes) / readers) <= 1.101


@given(st.integers(1, 16), st.data())
def test_files_that_are_small_beside_a_share_have_one_reader(readers, data):
    sizes = data.draw(st.lists(st.integers(50, 100), min_size=20 * readers, max_size=400))
    shares = [share for reader in range(readers) for share in deal(sizes, reader, readers)]
    assert [share.file for share in shares] == list(range(len(sizes)))


@pytest.mark.parametrize("suffix", [".txt", ".parquet"])
@pytest.mark.parametrize(("files", "readers"), [(1, 4), (1, 16), (3, 4), (9, 8), (8, 4)])
def test_readers_get_every_row_once_in_even_parts(tmp_path, suffix, files, readers):
    texts = write_shards(tmp_path, suffix, files, rows=400)
    parts = [texts_of(HFStream(tmp_path, reader=r, readers=readers)) for r in range(readers)]
    assert sorted(itertools.chain(*parts)) == sorted(texts)
    assert max(map(len, parts)) < 1.25 * min(map(len, parts))
