"""A config on a mesh: its model, optimizer, shardings and programs, with nothing allocated."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import muon_optax as mx
from muon_optax._common.errors import blame
from muon_optax.data import Tokenizer, token_batches
from muon_optax.models import Transformer
from muon_optax.models.llama import read_llama_weights
from muon_optax.models.sharding import BATCH_AXES
from muon_optax.train.config.tables import Config
from muon_optax.train.loss import language_loss
from muon_optax.train.mesh import check_divisible, make_mesh, param_shardings
from muon_optax.train.optimizer import make_optimizer, make_schedule
from muon_optax.train.state import TrainState, state_shardings, variables_of, with_variables
from muon_optax.train.step import make_train_step

_BATCH_DTYPES = {
    **dict.fromkeys(("inputs", "targets", "segment_ids", "positions"), jnp.int32),
    "weights": jnp.float32,
}


class Program:
    """What training `config` on `devices` takes. `config.model.vocab_size` must be set.

    Attributes:
        config: The config.
        mesh: The devices, laid out.
        model: The model, with shapes in place of arrays.
        parameters: How many weights it has.
        state: The `TrainState`'s shapes and shardings.
        batch_sharding: How a batch is to arrive.
        batch: A batch's shapes and shardings.
        step: The jitted train step, to be traced under `mesh`.
    """

    def __init__(self, config: Config, devices: Sequence[Any]) -> None:
        self.config = config
        self.mesh = make_mesh(config.mesh, devices)
        check_divisible(config, self.mesh)
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(BATCH_AXES))
        self.model = nnx.eval_shape(lambda: Transformer(config.model, rngs=nnx.Rngs(0)))
        weights = variables_of(self.model)[0]
        self.parameters = sum(weight.size for weight in jax.tree.leaves(weights))
        shardings = param_shardings(weights, self.mesh)
        self._weights = _placed(weights, shardings)
        with blame("optimizer"):
            self._tx = make_optimizer(config, self.model, shardings)
            shapes = jax.eval_shape(self._first_state, weights)
        self._shardings = state_shardings(shapes, shardings)
        self.state: TrainState = _placed(shapes, self._shardings)
        shape = (config.batch_size, config.seq_len)
        self.batch = {
            name: jax.ShapeDtypeStruct(shape, dtype, sharding=self.batch_sharding)
            for name, dtype in _BATCH_DTYPES.items()
        }
        clips = config.optimizer.qk_clip is not None
        self.step = make_train_step(
            self.model,
            lambda model, batch, _: language_loss(model, batch, max_logits=clips),
            self._tx,
            microbatches=config.microbatches,
            shardings=self._shardings,
            schedule=make_schedule(config),
        )

    def create_state(self) -> TrainState:
        """The state at step 0. Each device only ever holds its own shards of it."""
        config = self.config
        if config.init_from is None:

            def draw() -> Any:
                return variables_of(Transformer(config.model, rngs=nnx.Rngs(config.seed)))[0]

            return jax.jit(lambda: self._first_state(draw()), out_shardings=self._shardings)()
        with blame("init_from"):
            weights = read_llama_weights(config.init_from, config.model, self._weights)
        return jax.jit(self._first_state, out_shardings=self._shardings)(weights)

    def compile_step(self) -> jax.stages.Compiled:
        """`(state, batch) -> (state, metrics)`."""
        with jax.set_mesh(self.mesh), blame("optimizer"):
            return self.step.lower(self.state, self.batch).compile()

    def batches(self, tokenizer: Tokenizer, position: Any, *, evaluation: bool = False) -> Any:
        """An iterator of the run's batches, on its devices, from a saved position if any."""
        config = self.config
        dataset = token_batches(
            config.data,
            batch_size=config.batch_size,
            seq_len=config.seq_len,
            seed=config.seed,
            evaluation=evaluation,
            objective="causal" if config.model.kind == "decoder" else "masked",
            mask_rate=config.mask_rate,
            sharding=self.batch_sharding,
            tokenizer=tokenizer,
        )
        batches = iter(dataset)
        if position is not None:
            batches.set_state(position)
        return batches

    def _first_state(self, weights: Any) -> TrainState:
        masters = self.config.optimizer.master_weights
        params = optax.tree.cast(weights, jnp.bfloat16) if masters else weights
        model = with_variables(self.model, params, {})
        state = TrainState.create(model, self._tx, seed=self.config.seed)
        if masters:
            params, opt_state = mx.load_masters(weights, state.opt_state)
            state = state._replace(params=params, opt_state=opt_state)
        return state


def _placed(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        shardings,
    )
