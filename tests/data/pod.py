"""A pod's start against a stand-in Hub that has a CDN, pages and the anonymous rate limits."""

import json
from unittest import mock

from huggingface_hub import constants

from muon_optax.data import HFStream, RetryPolicy
from tests.data.helpers import texts_of, write
from tests.fake_hub import Hub

LIMITS = {"api": 500, "resolvers": 3000}


def start(folder, *, hosts, files, page_size, shared_cache=False):
    """Each host opens two splits, as a trainer does, and reads its share of one. Returns counts.

    The hosts share one address, and nothing else unless ``shared_cache``. They go one after
    another, all in one window of the limit, and with no retries to hide a refusal.
    """
    repo = folder / "hub/org/set"
    for i in range(files):
        write(repo / f"en/train-{i:05}.parquet", [f"{i:05}"])
        write(repo / f"fr/train-{i:05}.txt", ["another config"])
    write(repo / "en/validation-00000.parquet", ["held out"])
    splits = [{"split": s, "path": f"en/{s}-*"} for s in ("train", "validation")]
    configs = [{"config_name": "en", "data_files": splits}]
    (repo / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    retry, read = RetryPolicy(max_retries=0), []
    with Hub(folder / "hub").in_place() as hub:
        hub.use_cdn()
        hub.limits, hub.window, hub.page_size = LIMITS, 10**6, page_size
        for host in range(hosts):
            cache = folder / ("shared" if shared_cache else f"host{host}")
            with mock.patch.object(constants, "HF_ASSETS_CACHE", str(cache)):
                read += HFStream("org/set", "en", reader=host, readers=hosts, retry=retry)
                assert HFStream("org/set", "en", split="validation", retry=retry).peek()
    assert texts_of(read) == [f"{i:05}" for i in range(files)]
    return dict(hub.counts)
