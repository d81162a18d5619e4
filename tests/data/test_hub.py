"""What the Hub's answers are checked for, and how few requests are made."""

import json
import pickle
import re
from unittest import mock

import pytest
from huggingface_hub import constants

from muon_optax.data import DataError, HFStream, OutageError, RetryPolicy
from tests.data import pod
from tests.data.chaos import CARD
from tests.data.helpers import QUICK, take, texts_of, write, write_shards
from tests.data.test_retry import publish
from tests.fake_hub import Fault

ALWAYS = 10**6


def spans(hub):
    """The ranges that were asked for, as pairs of first and last byte."""
    return [tuple(map(int, re.findall(r"\d+", span))) for _, _, span, _ in hub.log if span]


@pytest.mark.parametrize("cdn", [False, True])
@pytest.mark.parametrize("kind", ["html", "page", "changed", "grown", 403, 404])
def test_an_answer_that_is_not_the_file_is_retried_or_else_an_error(hub, small_requests, kind, cdn):
    texts = publish(hub, ".txt", shards=1, rows=200)
    if cdn:
        hub.use_cdn()
    stream, match = HFStream("org/set", retry=QUICK), "^GET /cdn/" if cdn else "/resolve/"
    hub.faults.append(Fault(kind, 2, match, skip=2))
    assert texts_of(stream) == texts
    assert hub.faults[0].times == 0

    hub.faults, seen = [Fault(kind, ALWAYS, match, skip=2)], []
    with pytest.raises(OutageError, match=r"org/set/data/train-00\.txt"):
        seen.extend(stream)
    assert texts_of(seen) == texts[: len(seen)]


@pytest.mark.parametrize("kind", ["html", "page", "grown"])
@pytest.mark.parametrize("match", ["/revision/", "/tree/", "README", "train-00"])
def test_nor_is_the_very_first_answer_believed(hub, kind, match):
    write(hub.root / "org/set/train.txt", ["not in the config"])
    (hub.root / "org/set/README.md").write_text(CARD)
    texts = publish(hub, ".txt", shards=1, rows=9)
    hub.faults.append(Fault(kind, match=match))
    assert texts_of(HFStream("org/set", retry=QUICK)) == texts
    assert hub.faults[0].times == 0


@pytest.mark.parametrize("code", [None, "EntryNotFound"])
@pytest.mark.parametrize(
    "match", ["recursive=true", "recursive=false", "cursor", "README", "/data\\?"]
)
def test_a_passing_404_on_a_listing_or_the_card_is_retried(hub, match, code):
    write(hub.root / "org/set/train.txt", ["not in the config"])
    (hub.root / "org/set/README.md").write_text(CARD)
    texts = publish(hub, ".txt", shards=3, rows=9)
    hub.page_size = 2
    hub.faults.append(Fault(404, match=match, code=code))
    assert texts_of(HFStream("org/set", retry=QUICK)) == texts
    assert hub.faults[0].times == 0


def test_a_folder_that_a_large_repository_lacks_is_named_at_once(hub, caplog):
    publish(hub, ".txt", shards=3, rows=9)
    hub.page_size = 2
    with pytest.raises(DataError, match="No file matches org/set/data/no/such/"):
        HFStream("org/set", data_files="data/no/such/*").peek()
    assert "Retry" not in caplog.text


@pytest.mark.parametrize("kind", ["drip", "drip_headers", "byte"])
def test_a_drip_times_out(hub, kind):
    publish(hub, ".txt", shards=1, rows=200)
    hub.faults.append(Fault(kind, ALWAYS))
    with pytest.raises(OutageError, match=r"2 attempts: .*(dripped|Timeout)"):
        HFStream("org/set", retry=RetryPolicy(1, 0.001, timeout=0.1)).peek()


def test_a_partly_received_body_is_kept(hub):
    texts = publish(hub, ".txt", shards=1, rows=100)
    hub.faults.append(Fault("cut", ALWAYS))
    assert texts_of(HFStream("org/set", retry=QUICK)) == texts
    size = (hub.root / "org/set/data/train-00.txt").stat().st_size
    assert spans(hub) == [(start, size - 1) for start in range(0, size, 300)]
    assert len(spans(hub)) > 2 * QUICK.max_retries


@pytest.mark.parametrize("suffix", [".txt", ".parquet"])
def test_a_server_that_ignores_ranges_is_asked_once_a_file(hub, small_requests, suffix):
    texts = publish(hub, suffix, shards=2, rows=3000)
    hub.faults.append(Fault("ignore_range", ALWAYS))
    assert texts_of(HFStream("org/set", retry=QUICK)) == texts
    assert len(spans(hub)) == 2


def test_a_file_is_resolved_once_while_its_signed_url_lasts(
    hub, small_requests, caplog, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    texts = publish(hub, ".parquet", shards=2, rows=4000)
    hub.use_cdn()
    rows = iter(HFStream("org/set", retry=RetryPolicy(max_retries=0), epochs=3))
    assert texts_of(take(rows, 2 * len(texts))) == texts * 2
    assert hub.counts["resolvers"] == 2 < hub.counts["cdn"] / 10
    hub.expire_urls()
    assert texts_of(rows) == texts
    assert hub.counts["resolvers"] == 4
    assert hub.tokens_at_cdn == []
    assert "Retry" not in caplog.text


def test_a_renamed_dataset_takes_one_more_call_a_file(hub, small_requests):
    texts = publish(hub, ".txt", shards=2, rows=500)
    hub.renamed["org/old"] = "org/set"
    hub.use_cdn()
    assert texts_of(HFStream("org/old", retry=QUICK)) == texts
    assert hub.counts["resolvers"] == 4 < hub.counts["cdn"] / 5


def test_a_stream_that_has_been_opened_can_be_pickled(hub):
    texts = publish(hub, ".txt", shards=1, rows=9)
    stream = HFStream("org/set")
    stream.peek()
    assert texts_of(pickle.loads(pickle.dumps(stream))) == texts


def test_small_column_chunks_share_requests(hub):
    texts = publish(hub, ".parquet", shards=1, rows=5000)  # A hundred row groups.
    assert texts_of(HFStream("org/set", retry=QUICK)) == texts
    assert len(spans(hub)) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault(403, ALWAYS, code="GatedRepo"), "is gated.*injected fault"),
        (Fault(401, ALWAYS), "HTTP 401.*injected fault.*HF_TOKEN"),
        (Fault(402, ALWAYS, ""), "HTTP 402.*injected fault"),
    ],
)
def test_a_lasting_refusal_fails_at_once_in_the_servers_words(hub, caplog, fault, message):
    publish(hub, ".txt", shards=1, rows=9)
    hub.faults.append(fault)
    with pytest.raises(DataError, match=message):
        HFStream("org/set").peek()
    assert "Retry" not in caplog.text


@pytest.mark.parametrize(("page_size", "most_calls"), [(1000, 2), (100, 10)])
def test_a_hundred_patterns_take_few_calls_and_a_restart_one(hub, page_size, most_calls):
    names = [f"part{i:03}/data.txt" for i in range(100)]
    for name in names:
        write(hub.root / "org/set" / name, [name])
    configs = [{"config_name": "all", "data_files": [n.replace("data", "*") for n in names]}]
    (hub.root / "org/set/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    hub.commit("org/set")
    hub.page_size = page_size
    state = iter(HFStream("org/set")).get_state()
    assert state["settings"]["data"]["files"].startswith("100 of")
    assert hub.counts["api"] <= most_calls
    hub.counts.clear()
    iter(HFStream("org/set")).set_state(state)
    assert hub.counts["api"] == 1


def test_a_cache_that_cannot_be_written_or_is_damaged_is_done_without(hub, monkeypatch):
    texts = publish(hub, ".txt", shards=1, rows=9)
    assert texts_of(HFStream("org/set")) == texts
    (page,) = hub.root.rglob("listings-1/*.json")
    page.write_bytes(page.read_bytes()[:-9])
    assert texts_of(HFStream("org/set")) == texts
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(page))
    assert texts_of(HFStream("org/set")) == texts


def test_a_rate_limit_is_waited_out(hub, caplog):
    texts = publish(hub, ".txt", shards=3, rows=9)
    stream = HFStream("org/set", retry=RetryPolicy(max_retries=1, initial_delay=0))
    stream.peek()
    hub.limits, hub.window, hub._window_ends = {"resolvers": 2}, 1, 0
    assert texts_of(stream) == texts
    assert "rate limit reached). Retry 1 of 1 in 1.0 s" in caplog.text


def test_urls_name_a_revision_and_files(hub):
    texts = write_shards(hub.root / "org/set/data", ".txt", shards=3, rows=1)
    commit = hub.commit("org/set")
    url = f"hf://datasets/org/set@{commit}/data"
    write_shards(hub.root / "org/set/data", ".txt", shards=3, rows=1, seed=1)
    hub.commit("org/set")
    assert texts_of(HFStream([f"{url}/*-0[12].txt", f"{url}/train-00.txt"])) == [
        *texts[1:],
        texts[0],
    ]
    page = f"https://huggingface.co/datasets/org/set/blob/{commit}/data/train%2D01.txt?download=1"
    with mock.patch("muon_optax.data.files.urls.site_of", side_effect=AssertionError):
        assert texts_of(HFStream(page)) == texts[1:2]


@pytest.mark.parametrize("hosts", [8, pytest.param(64, marks=pytest.mark.long)])
def test_64_hosts_with_no_shared_cache_start_within_the_limits(tmp_path, hosts):
    """Hosts share nothing, so in the short form an eighth of them get an eighth of the limits."""
    counts = pod.start(tmp_path, hosts=hosts, files=128, page_size=100)
    assert "limited" not in counts
    assert counts["api"] <= pod.LIMITS["api"] * hosts / 64
    assert counts["resolvers"] <= pod.LIMITS["resolvers"] * hosts / 64


@pytest.mark.long
def test_64_hosts_start_on_a_repository_of_many_pages(tmp_path):
    assert "limited" not in pod.start(tmp_path, hosts=64, files=1024, page_size=1000)
