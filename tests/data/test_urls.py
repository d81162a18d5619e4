"""Every format from buckets and web servers, through the real clients and servers on loopback."""

import contextlib
import gzip
import socket

import fsspec
import pytest

from muon_optax.data import DataError, HFStream, OutageError, RetryPolicy
from tests.data.fake_buckets import BucketHandler
from tests.data.helpers import QUICK, documents, take, texts_of, through_json, write, write_shards
from tests.data.test_formats import BINARY, CLEAN, TEXTS
from tests.fake_hub import Fault, Hub

DOWNLOAD = r"^GET /(download/|(?!storage/)\w+/\w)"
buckets = pytest.mark.parametrize("scheme", ["gs", "s3"])
everywhere = pytest.mark.parametrize("scheme", ["gs", "s3", "http"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    connect = socket.socket.connect

    def stay_local(self, address):
        assert address == server.server_address, f"{address} is not the stand-in"
        return connect(self, address)

    server = Hub(tmp_path_factory.mktemp("buckets"), BucketHandler)
    with contextlib.closing(server), pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", stay_local)
        gcsfs, s3fs = map(pytest.importorskip, ("gcsfs", "s3fs"))
        assert fsspec.get_filesystem_class("gs") is gcsfs.core.GCSFileSystem
        # The clients' own retries are off where they can be, so that faults reach ours.
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        once = {"retries": {"total_max_attempts": 1}}
        options = {
            "gs": {"token": "anon", "endpoint_url": server.url},
            "s3": {"anon": True, "endpoint_url": server.url, "config_kwargs": once},
        }
        for scheme, values in options.items():
            patch.setitem(fsspec.config.conf, scheme, values)
        yield server


@pytest.fixture
def bucket(server, tmp_path, scheme):
    """A new bucket's folder and URL."""
    server.faults.clear(), server.log.clear()
    name = f"b{abs(hash(tmp_path))}"
    (server.root / name).mkdir()
    return server.root / name, f"{server.url}/{name}" if scheme == "http" else f"{scheme}://{name}"


@everywhere
def test_every_format_is_read(bucket):
    folder, url = bucket
    files = {name: text.encode() for name, text in CLEAN.items()} | BINARY
    files |= {"a.jsonl.gz": gzip.compress(files["a.jsonl"]), "empty.txt": b""}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    rows = HFStream([f"{url}/{name}" for name in files], columns="text", retry=QUICK)
    assert texts_of(rows) == TEXTS * (len(files) - 1)


@buckets
def test_folders_globs_and_splits_mean_what_they_do_on_disk_and_a_run_may_move(bucket):
    folder, url = bucket
    for i, name in enumerate(["train/a.txt", "train/deep/b c.txt", "test/a.txt", "train/.a.txt"]):
        write(folder / "set" / name, documents(3, seed=i))
    for path, options in [("set", {}), ("set/", {"split": "test"}), ("set/t*/**/*.txt", {})]:
        here, there = HFStream(f"{folder}/{path}", **options), HFStream(f"{url}/{path}", **options)
        rows, moved = iter(here), iter(there)
        seen = take(rows, 2)
        moved.set_state(through_json(rows.get_state()))
        assert seen + list(moved) == list(here) == list(there)


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        *(("s3", kind) for kind in (403, 404, 503, "reset", "short", "page", "ignore_range")),
        *(("gs", kind) for kind in (403, 404, "short", "page", "ignore_range")),
        *(("http", kind) for kind in (403, 503, "reset", "truncate", "html", "changed")),
    ],
)
def test_a_fault_changes_no_row(server, bucket, small_requests, kind):
    folder, url = bucket
    texts = write_shards(folder, ".txt", shards=1, rows=200)
    rows = iter(HFStream(f"{url}/train-00.txt", retry=QUICK))
    seen = take(rows, 1)
    server.faults.append(Fault(kind, times=2, match=DOWNLOAD))
    assert texts_of([*seen, *rows]) == texts
    assert server.faults[0].times == 0


@everywhere
def test_an_outage_loses_nothing_and_a_changed_file_is_an_error(server, bucket, small_requests):
    folder, url = bucket
    texts = write_shards(folder, ".txt", shards=1, rows=200)
    stream = HFStream(f"{url}/train-00.txt", retry=QUICK)
    rows = iter(stream)
    seen = take(rows, 1)
    server.faults.append(Fault(403, times=10**6, match=DOWNLOAD))
    with pytest.raises(OutageError, match=r"train-00\.txt in 4 attempts"):
        seen.extend(rows)
    server.faults.clear()
    assert texts_of([*seen, *rows]) == texts

    write(folder / "train-00.txt", texts[::-1])
    with pytest.raises(DataError, match=r"train-00\.txt.* changed"):
        list(stream)


@pytest.mark.parametrize("scheme", ["http"])
def test_without_an_etag_the_date_tells_that_a_file_changed(bucket, small_requests, monkeypatch):
    def dated(self, data, sha, file=BucketHandler.file):
        status, body, headers = file(self, data, sha)
        headers["Last-Modified"] = headers.pop("ETag")
        return status, body, headers

    monkeypatch.setattr(BucketHandler, "file", dated)
    folder, url = bucket
    texts = write_shards(folder, ".txt", shards=1, rows=200)
    rows = iter(HFStream(f"{url}/train-00.txt", retry=QUICK))
    next(rows)
    write(folder / "train-00.txt", texts[::-1])
    with pytest.raises(DataError, match=r"train-00\.txt.* changed"):
        list(rows)


@pytest.mark.parametrize("scheme", ["s3"])
def test_a_folder_that_fails_to_list_and_a_drip_are_retried(server, bucket):
    folder, url = bucket
    write(folder / "a/1.txt", ["one"]), write(folder / "b/2.txt", ["two" * 99])
    server.faults += [Fault(503, match="prefix=a"), Fault(404, match="prefix=b")]
    server.faults.append(Fault("drip", match="^GET .*/b/2.txt"))
    retry = RetryPolicy(initial_delay=0.001, timeout=0.1)
    assert texts_of(HFStream(f"{url}/**", retry=retry)) == ["one", "two" * 99]
    assert not any(fault.times for fault in server.faults)


@everywhere
def test_a_wrong_name_or_no_access_fails_at_once(server, bucket, caplog):
    folder, url = bucket
    write(folder / "a.txt", ["one"])
    with pytest.raises(DataError, match=r"b\.txt( does not exist|: HTTP 404)"):
        HFStream(f"{url}/b.txt").peek()
    server.gated.add(folder.name)
    with pytest.raises(DataError, match=r"a\.txt: .*(Forbidden|PermissionError)"):
        HFStream(f"{url}/a.txt").peek()
    assert "Retry" not in caplog.text


@pytest.mark.parametrize("scheme", ["http"])
def test_a_urls_query_is_sent_and_never_shown(server, bucket, caplog):
    folder, url = bucket
    write(folder / "a.txt", ["one"])
    server.faults.append(Fault(503, match=""))
    with caplog.at_level("INFO", "muon_optax"):
        rows = iter(HFStream(f"{url}/a.txt?signature=secret", retry=QUICK))
        assert texts_of(rows) == ["one"]
    assert all(path.endswith("=secret") for _, path, _, _ in server.log)
    assert "secret" not in caplog.text + str(rows.get_state())


def test_any_other_file_system_serves(tmp_path):
    path = write(tmp_path / "a.txt", ["one"])
    fsspec.filesystem("memory").pipe(f"{tmp_path}/deep/a.txt", b"two\n")
    assert texts_of(HFStream(f"file://{path}")) == ["one"]
    assert texts_of(HFStream(f"memory://{tmp_path}/**/*.txt")) == ["two"]
    assert texts_of(HFStream([f"memory://{tmp_path}/deep/a.txt"] * 20)) == ["two"]
    with pytest.raises(DataError, match="different stores"):
        HFStream([f"memory://{tmp_path}/deep/a.txt", path])


def test_a_missing_client_names_its_extra(monkeypatch):
    def missing(protocol):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(DataError, match=r"muon-optax\[s3\]"):
        HFStream("s3://bucket/a.txt")
