"""Orbax checkpoints: written in the background, and verified when read.

`checkpoints/STEP/state` holds a `TrainState`'s arrays by name. `checkpoints/STEP/record` holds
JSON: the format version, the config, the data positions, and checksums of the arrays and of
itself. TensorStore alone would read a flipped bit as just another weight.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from muon_optax._common.errors import TrainError
from muon_optax.train import hosts
from muon_optax.train.state import TrainState
from muon_optax.train.storage.folder import brief

logger = logging.getLogger(__name__)

VERSION = 2


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint holds beside its arrays, all of it JSON.

    Attributes:
        step: Steps taken.
        config: The resolved `Config`.
        data: The training stream's position, which any number of hosts can resume from.
        eval_data: The start of the held-out stream, which pins its commit.
        arrays: Each array's type and shape, by name.
        began_with: The format version of the release that began the run.
    """

    step: int
    config: dict[str, Any]
    data: Any
    eval_data: Any
    arrays: dict[str, str]
    began_with: int = VERSION


def describe_arrays(state: TrainState) -> dict[str, str]:
    """The `Record.arrays` of a concrete or abstract state."""
    # The optimizer's states name their format versions with empty fields, which count too.
    named = _by_name(state, is_leaf=lambda node: type(node) is tuple and not node)
    return {
        k: "empty" if type(x) is tuple else f"{x.dtype}{list(x.shape)}" for k, x in named.items()
    }


def restore_newest(
    run: epath.Path, target: Callable[[Record], TrainState]
) -> tuple[TrainState, Record] | None:
    """Reads the newest intact checkpoint, or None if there are none at all. It writes nothing.

    Args:
        run: The run's folder.
        target: Returns the abstract, sharded state to restore a record's arrays to. It may refuse
            the record by raising TrainError.
    """
    folder = run / "checkpoints"
    steps = hosts.gather(_saved_steps(folder))[0]
    for step in reversed(steps):
        try:
            record, checksums = _on_all_hosts(_read_record, folder / str(step))
            state = _on_all_hosts(_read_state, folder / str(step), target(record))
            for name, checksum in _checksums(state).items():
                if checksum != checksums[name]:
                    raise _Damaged(f"{name} does not match its checksum")
        except _Damaged as error:
            logger.warning(
                "checkpoint %s is damaged, so it is not used: %s", folder / str(step), error
            )
        else:
            return state, record
    if steps:
        raise TrainError(
            f"no checkpoint in {folder} can be read, and nothing was changed. "
            "To start again, choose another --out"
        )
    return None


class Checkpoints:
    """Saves the steps after `start`, one at a time, and deletes all but the newest `keep`."""

    def __init__(self, run: epath.Path, start: int, keep: int) -> None:
        self._folder = run / "checkpoints"
        self.newest = self._checked = start
        with self._explained():
            if hosts.is_primary():
                _set_aside_after(self._folder, start)
            hosts.gather(None)  # No host may list the folder before that.
            options = ocp.CheckpointManagerOptions(
                preservation_policy=ocp.checkpoint_managers.LatestN(keep),
                cleanup_tmp_directories=True,
                lightweight_initialize=True,
            )
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, state: TrainState, record: Record) -> None:
        """Returns once the arrays are off the devices. The checkpoint appears whole, or never."""
        content = {"version": VERSION, **dataclasses.asdict(record), "checksums": _checksums(state)}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)),
            record=ocp.args.JsonSave({**content, "crc32": _crc32(content)}),
        )
        with self._explained():
            self._manager.save(record.step, args=items, force=True)
        self.newest = record.step

    def check(self) -> None:
        """Raises if the save in the background has failed. It does not wait."""
        # Not `check_for_errors`: it can take the error away from Orbax's own thread, which then
        # believes in the new checkpoint and deletes an old one.
        if self._checked != self.newest and not self._manager.is_saving_in_progress():
            self._checked = self.newest
            with self._explained():
                self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save."""
        with self._explained():
            self._manager.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's failures are ValueErrors.
            raise TrainError(
                f"cannot write a checkpoint in {self._folder}: {brief(error)}. The earlier ones "
                "are intact: mend the cause and run the same command again"
            ) from error


class _Damaged(Exception):
    pass


def _on_all_hosts(read: Callable[..., Any], *args: Any) -> Any:
    """Calls `read`. Hosts read different files, so damage that one meets is raised on all."""
    result = problem = None
    try:
        result = read(*args)
    except (TrainError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax passes on whatever a broken file causes.
        problem = brief(error.__cause__ or error)
    if problems := list(filter(None, hosts.gather(problem))):
        raise _Damaged(problems[0])
    return result


def _read_record(checkpoint: epath.Path) -> tuple[Record, dict[str, int]]:
    content = json.loads((checkpoint / "record" / "metadata").read_bytes())
    if content.pop("crc32") != _crc32(content):
        raise ValueError("its record does not match its checksum")
    if (version := content.pop("version")) > VERSION:
        raise TrainError(
            f"{checkpoint} has format version {version}, and this muon-optax reads up to "
            f"{VERSION}: upgrade it"
        )
    checksums = content.pop("checksums")
    return Record(**{"began_with": version} | content), checksums


def _read_state(checkpoint: epath.Path, target: TrainState) -> TrainState:
    # A checkpointer would wait for hosts whose read has failed; the bare handler does not.
    wanted = _by_name(target)
    args = ocp.args.PyTreeRestore(wanted, ocp.checkpoint_utils.construct_restore_args(wanted))
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, _FinishesReads()))
    with contextlib.closing(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as handler:
        arrays = handler.restore(checkpoint / "state", args=args)
    return jax.tree.unflatten(jax.tree.structure(target), [arrays[name] for name in wanted])


class _FinishesReads(ocp.type_handlers.ArrayHandler):
    """Reads as Orbax does, but lets the other reads end when one fails.

    Orbax would close its event loop on them, and each would print a traceback when collected.
    """

    async def deserialize(self, infos: Any, args: Any = None) -> Any:
        others = asyncio.all_tasks()
        try:
            return await ocp.type_handlers.get_type_handler(jax.Array).deserialize(infos, args)
        finally:
            while reads := asyncio.all_tasks() - others:
                await asyncio.gather(*reads, return_exceptions=True)


def _saved_steps(folder: epath.Path) -> list[int]:
    named = [path for path in folder.iterdir() if path.name.isdigit()] if folder.exists() else []
    return sorted(int(path.name) for path in named if ocp.utils.is_checkpoint_finalized(path))


def _set_aside_after(folder: epath.Path, start: int) -> None:
    """Renames the checkpoints that could not be resumed from, since their steps will recur."""
    for step in _saved_steps(folder):
        if step > start:
            aside = folder / f"{step}.damaged"
            aside.rmtree(missing_ok=True)
            (folder / str(step)).rename(aside)


def _by_name(state: TrainState, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state, is_leaf)
    }


def _checksums(state: TrainState) -> dict[str, int]:
    return {name: int(x) for name, x in jax.device_get(_sum_bits(_by_name(state))).items()}


@jax.jit
def _sum_bits(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Sums each array's bit patterns modulo 2³², which gives the same on any mesh."""

    def total(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return x.view(f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32)

    return jax.tree.map(total, arrays)


def _crc32(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
