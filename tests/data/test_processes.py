"""What only real processes can show: exits, and several hosts."""

import json
import socket
import time

import numpy as np

from muon_optax.data import HFDataLoader, merge_states, token_batches
from tests.data.helpers import joined, output_of, python, recipe, take, write_shards
from tests.fake_hub import Fault

SHAPE = {"batch_size": 8, "seq_len": 16}

STOPS_IN_MID_STREAM = """
import sys
from muon_optax.data import *

def start(path, **retry):
    recipe = Recipe((Source(path, data_files="*"),), retry=RetryPolicy(**retry))
    batches = iter(token_batches(recipe, batch_size=8, seq_len=16))
    batches.start_prefetch()
    return batches

rows = iter(HFStream("org/busy", data_files="*"))
next(rows)
stalled, busy = start("org/stalled", timeout=999), start("org/busy")
waiting = start("org/down", initial_delay=999, max_delay=999)
assert not {"datasets", "torch", "flax"} & sys.modules.keys()
sys.stdin.read()
"""

TWO_HOSTS = """
import json, os, sys
import jax, numpy as np
from muon_optax.data import *
from tests.data.helpers import recipe, take

child, address = os.fork(), sys.argv[1]  # Before JAX starts, so that the imports are paid once.
rank = int(child == 0)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("host", "local"))
out = {"runs": []}
# Each host holds one run of rows, two runs, or all of them.
for axes in (("host", "local"), ("local", "host"), "local"):
    sharding = jax.NamedSharding(mesh, jax.P(axes))
    batches = iter(token_batches(recipe(sys.argv[2]), batch_size=8, seq_len=16, sharding=sharding))
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
    seen = [np.asarray(whole(batch["inputs"])).tolist() for batch in take(batches, 5)]
    out["runs"].append([seen, batches.get_state()])

loader = HFDataLoader([{}] * 12, batch_size=4, rank=rank, world_size=2)
solved = next(loader)["dataset_index"]
loader.exclude_on_all_hosts(solved[: rank + 1])
loader.exclude_on_all_hosts([])
with open(f"{sys.argv[2]}/.{rank}", "w") as file:
    json.dump(out | {"loader": loader.state_dict()}, file)
jax.distributed.shutdown()
if child:
    print(os.waitpid(child, 0)[1])
"""


def test_a_process_exits_cleanly_while_requests_stall_wait_and_parse(hub):
    for repo in ("org/stalled", "org/down", "org/busy"):
        write_shards(hub.root / repo, ".parquet", shards=1, rows=50_000 if "busy" in repo else 9)
        hub.commit(repo)
    hub.faults += [Fault("stall", 99, "stalled/resolve"), Fault(503, 99, "down/resolve")]
    process = python(STOPS_IN_MID_STREAM, env=hub.environment())
    try:
        while process.poll() is None and not {"stall", 503} <= {kind for *_, kind in hub.log}:
            time.sleep(0.01)
        # A stall lasts 60 seconds and the back-off longer, so waiting for either fails this.
        _, errors = process.communicate(timeout=45)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    assert all("Retry 1 of 8" in line for line in errors.splitlines()), errors


def test_two_hosts_make_the_global_batches_of_one_and_share_their_exclusions(tmp_path):
    write_shards(tmp_path, ".jsonl", shards=3, rows=100)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert output_of(python(TWO_HOSTS, address, tmp_path)) == 0
    first, second = (json.loads((tmp_path / f".{rank}").read_text()) for rank in range(2))

    alone = iter(token_batches(recipe(tmp_path), **SHAPE))
    expected = joined(take(alone, 5))["inputs"]
    readers = []
    for (seen, state), (also_seen, other_state) in zip(first["runs"], second["runs"], strict=True):
        np.testing.assert_equal(np.concatenate(seen), expected)
        assert also_seen == seen
        assert merge_states([state, other_state]) == alone.get_state()
        readers.append("".join(state["readers"]))
    assert readers == ["0123", "0145", "01234567"]

    batch = next(HFDataLoader([{}] * 12, batch_size=4))["dataset_index"]
    assert first["loader"] == second["loader"]
    assert first["loader"]["excluded"] == sorted(batch[[0, 2, 3]])
