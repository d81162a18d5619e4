"""Opening a saved run: its state as today's optimizer keeps it, its model, and its files."""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath
from flax import traverse_util

import muon_optax as mx
from muon_optax._common.errors import TrainError
from muon_optax.data import RetryPolicy, Tokenizer, load_tokenizer
from muon_optax.train.config.changes import listed_differences, saved_config, with_own_tokenizer
from muon_optax.train.config.tables import Config, MeshConfig
from muon_optax.train.program import ModelFactory, Program
from muon_optax.train.state import TrainState, only, placed, shardings_of, state_shardings
from muon_optax.train.storage.checkpoints import describe_arrays, restore
from muon_optax.train.storage.folder import ORIGIN, names_in
from muon_optax.train.storage.records import BRIEF_RETRY, Record, locate, no_checkpoint


class Checkpoint(NamedTuple):
    """A checkpoint on the devices.

    Attributes:
        program: What its arrays were laid out for.
        state: Its arrays.
        record: The rest of it.
        damaged: The steps of newer checkpoints that proved to be damaged.
    """

    program: Program
    state: TrainState
    record: Record
    damaged: list[int]

    def model(self) -> Any:
        """The model, with float32 weights."""
        weights = self.program.weights(self.state)
        return self.state._replace(params=weights).merge(self.program.model)


def load_model(
    run: str | os.PathLike[str], *, model: ModelFactory | None = None
) -> tuple[Any, Config]:
    """A run's model, in float32 on one device, and the run's config.

    The config's tokenizer is the run's own copy, if it has one: the original may have changed.

    Args:
        run: A run's folder, for its newest intact checkpoint; or `RUN@STEP`.
        model: What `train` was given as `model`, if anything.

    Raises:
        TrainError: If there is no such checkpoint, or it cannot be read.

    Example:
        model, config = load_model("runs/muon@200")
    """

    def program_of(record: Record) -> Program:
        config = dataclasses.replace(saved_config(record), mesh=MeshConfig())
        # No step is taken, so a model that came with its own loss can do without it here.
        return Program(config, jax.local_devices()[:1], model, model and _no_loss)

    checkpoint = open_named(run, program_of, weights_only=True)
    return checkpoint.model(), with_own_tokenizer(saved_config(checkpoint.record), locate(run)[0])


def open_named(
    name: str | os.PathLike[str],
    program_of: Callable[[Record], Program],
    retry: RetryPolicy = BRIEF_RETRY,
    *,
    weights_only: bool = False,
) -> Checkpoint:
    """`open_checkpoint` of `RUN` or `RUN@STEP`, which must be there."""
    if checkpoint := open_checkpoint(*locate(name), program_of, retry, weights_only=weights_only):
        return checkpoint
    raise no_checkpoint(name)


def open_checkpoint(
    run: epath.Path,
    step: int | None,
    program_of: Callable[[Record], Program],
    retry: RetryPolicy,
    *,
    weights_only: bool = False,
) -> Checkpoint | None:
    """Reads a checkpoint, and converts an optimizer's state that an older release laid out.

    Args:
        run: The run's folder.
        step: Which checkpoint; by default the newest intact one, or None if there are none.
        program_of: The program of a record's own config, or of one with the same arrays.
        retry: How long to wait for the storage.
        weights_only: Leaves the optimizer's state out, unless it holds part of the weights.
    """
    programs: dict[int, Program] = {}

    def target(record: Record) -> TrainState:
        program = programs[record.step] = programs.get(record.step) or program_of(record)
        _check_same_model(run, record, program)
        if weights_only and not program.config.optimizer.master_weights:
            return program.state._replace(opt_state=None)
        if record.arrays == describe_arrays(program.state):
            return program.state
        stored = program.state._replace(opt_state=_stored_optimizer(record))
        return placed(stored, state_shardings(stored, shardings_of(stored.params)))

    if (restored := restore(run, step, target, retry)) is None:
        return None
    state, record, damaged = restored
    program = programs[record.step]
    if state.opt_state is not None and record.arrays != describe_arrays(program.state):
        momentum = program.config.optimizer.momentum
        convert = jax.jit(
            lambda old, params: mx.convert_state(old, program.tx, params, momentum=momentum),
            out_shardings=shardings_of(program.state.opt_state),
        )
        opt_state = convert(state.opt_state, only(state.params, program.trained))
        state = state._replace(opt_state=opt_state)
    return Checkpoint(program, state, record, damaged)


def tokenizer_of(name: str | os.PathLike[str], record: Record) -> Tokenizer:
    """A run's tokenizer and chat template, as training used them."""
    recipe = with_own_tokenizer(saved_config(record), locate(name)[0]).data
    tokenizer = load_tokenizer(recipe.tokenizer, chat_template=recipe.chat_template)
    begin_as_trained(tokenizer, record)
    return tokenizer


def begin_as_trained(tokenizer: Tokenizer, record: Record) -> None:
    """Makes `tokenizer` begin a text with the token that a checkpoint's weights have learned."""
    # Under release 0.1 that was always the token that ends one.
    tokenizer.start_id = record.data["settings"].get("start_id", tokenizer.eos_id)


@contextlib.contextmanager
def origin_of(name: str | os.PathLike[str]) -> Iterator[Path | None]:
    """A local folder with the settings of the Hugging Face model that a run descends from."""
    stored = locate(name)[0] / ORIGIN
    with tempfile.TemporaryDirectory() as folder:
        files = names_in(stored)
        for file in files:
            (stored / file).copy(Path(folder) / file)
        yield Path(folder) if files else None


def _no_loss(*_: Any) -> Any:
    raise TrainError("this model was loaded without its loss")


def _check_same_model(run: epath.Path, record: Record, program: Program) -> None:
    if record.own_model and program.own_model is None:
        raise TrainError(
            f"{run} holds a {record.own_model}, which only your code can build: pass model= to "
            "load_model or train"
        )
    stored, wanted = (
        {name: shape for name, shape in arrays.items() if name.startswith(("params.", "extra."))}
        for arrays in (record.arrays, describe_arrays(program.state))
    )
    if stored != wanted:
        raise TrainError(f"{run} holds another model:{listed_differences(stored, wanted)}")


def _stored_optimizer(record: Record) -> dict[str, Any]:
    """The shapes of a record's optimizer state, in plain nested dicts."""

    def shape_of(description: str) -> Any:
        if description == "empty":
            return ()
        dtype, _, sizes = description.partition("[")
        return jax.ShapeDtypeStruct(tuple(map(int, re.findall(r"\d+", sizes))), dtype)

    flat = {k: shape_of(v) for k, v in record.arrays.items() if k.startswith("opt_state.")}
    return traverse_util.unflatten_dict(flat, sep=".")["opt_state"]
