"""Every setting of a run. docs/training.md describes each key."""

import dataclasses
from typing import Annotated, Any, TypeVar

from muon_optax._common.checks import NonNegativeInt, PositiveInt, Range, check_fields
from muon_optax.data import Recipe, stdlib_recipe
from muon_optax.models import ModelConfig
from muon_optax.train.config.optimizer import OptimizerConfig, ScheduleConfig

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. If unset, `data` takes the devices that the others leave."""

    data: PositiveInt | None = None
    fsdp: PositiveInt = 1
    expert: PositiveInt = 1
    tensor: PositiveInt = 1

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """How often to save, and how many checkpoints to keep."""

    every: PositiveInt = 100
    keep: PositiveInt = 3

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """How often to evaluate, and on how many held-out batches. Zero batches is never."""

    every: PositiveInt = 100
    batches: NonNegativeInt = 16

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class Config:
    """A whole run. The defaults are a small byte-level model on Python's standard library."""

    out: str = "runs/muon"
    steps: PositiveInt = 300
    batch_size: PositiveInt = 16
    seq_len: PositiveInt = 128
    microbatches: PositiveInt = 1
    mask_rate: float = 0.15
    seed: Annotated[int, Range(least=0, below=2**31)] = 0
    init_from: str | None = None
    tensorboard: bool = False
    data: Recipe = dataclasses.field(default_factory=stdlib_recipe)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig()  # noqa: RUF009 (frozen)
    schedule: ScheduleConfig = ScheduleConfig()  # noqa: RUF009 (frozen)
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.out:
            raise ValueError("out must not be empty")
        if self.batch_size % self.microbatches:
            raise ValueError(
                f"microbatches ({self.microbatches}) must divide batch_size ({self.batch_size})"
            )


def replaced(table: T, key: str, value: Any) -> T:
    """A copy of a config, or of one of its tables, with a dotted key set."""
    name, _, rest = key.partition(".")
    value = replaced(getattr(table, name), rest, value) if rest else value
    return dataclasses.replace(table, **{name: value})  # type: ignore[type-var]
