"""The `parallel` and `pipeline` sections."""

from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.profiler import Layout
from stageloom.schedules import KINDS, RECOMPUTE_MODES
from stageloom.trainer._config.checks import check_range, choose, memory_size
from stageloom.trainer._config.load import not_a_key, one_or_each

_STYLES = ("column", "row", "vocabulary", "between", "divide", "sequence", "gather", "gather_reduce")
SIZES = ("pipeline", "data", "tensor")
#: Giving one of these leaves the sizes to the planner, and giving a size leaves these at their defaults.
OPTIONS = ("expert", "context", "sequence", "shard")


@dataclass
class ParallelConfig:
    """How the ranks are laid out, which docs/parallel.md describes.

    If none of `pipeline`, `data` and `tensor` is given, the planner [chooses the layout](docs/training.md#the-layout)
    for the machine's accelerators, with `shard`, `expert`, `context` and `sequence`. Once one size is a number, the
    others default to 1. Any of these keys may be `auto`, as in `parallel.tensor=8 parallel.data=auto`.
    """

    # A Job's section has nothing left to choose.
    #: The pipeline-parallel size. Each rank needs a block, or two under `interleaved` and the V schedules.
    pipeline: int = 1
    #: The data-parallel size: the number of replicas, up to 4,096. `train.global_batch` is the batch of all replicas
    #: together.
    data: int = 1
    #: The tensor-parallel size, up to 128. It must divide the attention heads, and the units of an expert or of GPT-2's
    #: MLP.
    tensor: int = 1
    #: The [expert-parallel](docs/experts.md) size. These ranks are taken from the replicas, so it must divide
    #: `parallel.data`.
    expert: int = 1
    #: The [context-parallel](docs/context.md) size: the ranks that divide each row's tokens. It multiplies the number
    #: of ranks.
    context: int = 1
    #: Turn on [sequence parallelism](docs/sequence.md): the tensor ranks also divide the tokens in norms and residuals.
    sequence: bool = False
    #: What is sharded over the replicas: `none`, `optimizer` (ZeRO-1) or `weights` (ZeRO-3, as in FSDP). It has no
    #: effect on one replica. If it is not given and the planner chooses `parallel.data`, the planner chooses this too.
    shard: str = "none"
    #: With `model.function` and tensor ranks: a [style](docs/parallel.md#tensor-plans) for each pattern of module
    #: names, such as `*.up:column,*.down:row`. The first step [checks it](docs/parallel.md#the-check-of-a-plan) against
    #: the unsplit blocks.
    tensor_plan: dict[str, str] = field(default_factory=dict)
    #: False trains under a `tensor_plan`, or a named model's own plan, that
    #: [cannot be checked](docs/parallel.md#the-check-of-a-plan).
    check_tensor_plan: bool = True
    #: On a machine with no accelerator, the value of `parallel.pipeline` if that is not a number, up to the model's
    #: blocks. The examples set it to 2.
    cpu_pipeline: int = 1
    #: Not a key: those of SIZES and OPTIONS that the planner is to choose. They are at their least until then.
    auto: tuple[str, ...] = not_a_key(())

    @property
    def ranks(self) -> int:
        return self.pipeline * self.data * self.context * self.tensor

    @property
    def replicas(self) -> int:
        """The ranks that have the same dense weights."""
        return self.data * self.context

    def layout(self, **options: Any) -> Layout:
        """In the planner's terms, with a Layout's other fields."""
        sizes = {name: getattr(self, name) for name in (*SIZES, "expert", "context")}
        shard, scattered = self.shard if self.replicas > 1 else "none", self.sequence and self.tensor > 1
        return Layout(**sizes, shard=shard, sequence_parallel=scattered, **options)

    @property
    def is_open(self) -> bool:
        """Whether the machine has yet to settle a size."""
        return bool(self.auto) or self.cpu_pipeline > 1

    def most_microbatches(self, microbatches: int) -> int:
        """Of a step's, how many the first replica runs. The others run as many or one fewer."""
        return -(-microbatches // self.data)

    def check(self) -> None:
        check_range("parallel.expert", self.expert, 1, 4096)
        # A script may have set one since the config was loaded.
        least = vars(ParallelConfig()) | {"data": self.expert if self.data > 1 else 1}
        self.auto = tuple(name for name in self.auto if getattr(self, name) == least[name])
        self.data = self.expert if "data" in self.auto else self.data
        check_range("parallel.pipeline", self.pipeline, 1, 1024)
        check_range("parallel.cpu_pipeline", self.cpu_pipeline, 1, 1024)
        check_range("parallel.data", self.data, 1, 4096)
        check_range("parallel.tensor", self.tensor, 1, 128)
        check_range("parallel.context", self.context, 1, 1024)
        self.shard = choose("parallel.shard", self.shard, ["none", "optimizer", "weights"])
        self.tensor_plan = {
            pattern: choose(f"parallel.tensor_plan: {pattern}", style, _STYLES)
            for pattern, style in self.tensor_plan.items()
        }


@dataclass
class PipelineConfig:
    """The pipeline schedule and its memory. docs/schedules.md describes the schedules."""

    #: `auto` searches on the measured costs. Or `gpipe`, `1f1b`, `interleaved`, `zb-h1`, `zb-h2`, `zb-v`, `v-half`,
    #: `v-min`, `dualpipe-v`, or the path of a schedule file.
    schedule: str = "auto"
    #: [Activation checkpointing](docs/recomputation.md): `none`, `full`, `advance` or `bubble`. Null recomputes what
    #: the memory forces. Under a `pipeline.memory_limit` of your own, a named schedule or a schedule file recomputes
    #: more only if this key is set.
    recompute: str | None = None
    # A list is held as one text, with commas between.
    #: One size for every rank, such as `64GiB`, or a list such as `[22GiB, 10GiB]` with a size for each pipeline rank
    #: or for each of all ranks. It includes weights, gradients and optimizer state. Null takes
    #: [what the device has free, less a reserve](docs/search.md#the-memory-limit), as does a limit above what the
    #: device has. `none` is no limit. A plan that cannot fit is refused.
    memory_limit: str | None = one_or_each()
    #: `auto` measures the kernels and takes the fastest, and `torch` is plain torch. The path of a run's `kernels.json`
    #: pins that run's choices. Together with the run's `schedule.json`, it also pins
    #: [any later schedules](docs/training.md#correcting-the-plan).
    kernels: str = "auto"
    #: A file from `stageloom plan`, which `--plan` also sets. See
    #: [Training on a plan](docs/profiler.md#training-on-a-plan).
    plan: str | None = None
    #: Seconds that a rank waits for another before it names the stalled one, and the ranks restart.
    timeout: float = 600.0

    @property
    def memory_limits(self) -> int | tuple[int, ...] | None:
        entries = [None] if self.memory_limit is None else self.memory_limit.strip("[] ").split(",")
        sizes = [memory_size("pipeline.memory_limit", each and each.strip("'\" ")) for each in entries]
        if len(sizes) > 1 and None in sizes:
            raise UsageError("pipeline.memory_limit needs a size for each rank, and cannot have none among them")
        return sizes[0] if len(sizes) == 1 else tuple(filter(None, sizes))

    @property
    def memory_bytes(self) -> int | None:
        """The least that any rank may hold."""
        return min(limits) if isinstance(limits := self.memory_limits, tuple) else limits

    def check_ranks(self, parallel: ParallelConfig) -> None:
        limits, counts = self.memory_limits, (parallel.pipeline, parallel.ranks)
        if isinstance(limits, tuple) and not parallel.is_open and len(limits) not in counts:
            or_all = f", or for each of all {parallel.ranks}" if parallel.ranks > parallel.pipeline else ""
            raise UsageError(
                f"pipeline.memory_limit has {len(limits)} sizes, and parallel.pipeline is {parallel.pipeline}. Give "
                f"one size, or one for each pipeline rank{or_all}."
            )

    def check(self) -> None:
        if not names_file(self.schedule):
            otherwise = ", or name a schedule file"
            self.schedule = choose("pipeline.schedule", self.schedule, ["auto", *KINDS], otherwise=otherwise)
        if not names_file(self.kernels):
            otherwise = ", or name the kernels.json of an earlier run"
            self.kernels = choose("pipeline.kernels", self.kernels, ["auto", "torch"], otherwise=otherwise)
        if self.recompute is not None:
            self.recompute = choose("pipeline.recompute", self.recompute, RECOMPUTE_MODES)
        check_range("pipeline.timeout", self.timeout, 0.1, 1e7)
        given: object = self.memory_limit
        if isinstance(given, list | tuple):  # A script has set it.
            self.memory_limit = ",".join(map(str, given))
        if self.memory_limit is not None and self.memory_bytes is None:
            self.memory_limit = "none"


def names_file(value: str) -> bool:
    return "." in value or "/" in value
