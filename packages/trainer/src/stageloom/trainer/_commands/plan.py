"""`stageloom plan`. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.core import UsageError
from stageloom.trainer._commands import _options as options
from stageloom.trainer._config.checks import whole_numbers

_Sizes = Annotated[str | None, typer.Option(metavar="N,...", help="Try only these sizes.")]


def plan(
    profile: options.ProfileFile,
    devices: Annotated[int, typer.Option(help="How many to use.", show_default=False)],
    global_batch: options.GlobalBatch,
    memory: options.Memory = None,
    out: Annotated[Path, typer.Option(help="Where the best plan goes.", readable=False)] = Path("plan.json"),
    sequence_length: options.SequenceLength = None,
    headroom: Annotated[float, typer.Option(help="The share of the memory to leave free.")] = 0.02,
    top: Annotated[int, typer.Option(help="How many plans to show.")] = 5,
    pipeline: _Sizes = None,
    data: _Sizes = None,
    tensor: _Sizes = None,
    micro_batch: _Sizes = None,
    sequence_parallel: Annotated[
        bool | None, typer.Option(help="By default both are tried. Megatron-LM has it, and `stageloom train` has not.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Of none, optimizer and weights. By default the first two.")
    ] = None,
    schedule: Annotated[str | None, typer.Option(metavar="NAME,...", help="Try only these schedules.")] = None,
    recompute: options.Recompute = None,
    devices_per_node: options.PerNode = None,
    within_node: options.WithinNode = None,
    between_nodes: options.BetweenNodes = None,
    rejected: Annotated[bool, typer.Option("--rejected", help="List every layout that was rejected.")] = False,
) -> None:
    """Find the fastest way to divide a model among devices.

    Searches the pipeline, data and tensor sizes, the microbatch size, optimizer sharding, the split, recomputation and
    the schedule.

    \b
    Example:
      stageloom profile examples/llama-70b.json --device h100 --sequence-lengths 8192 --out runs/70b
      stageloom plan runs/70b --devices 64 --memory 72GiB --global-batch 64 --tensor 8 --no-sequence-parallel
    """
    from stageloom.profiler import find_plans, write_plan
    from stageloom.trainer._workflows.profile import cluster, printing

    read = cluster.on_cluster(profile, devices_per_node, within_node, between_nodes)
    limit, length = cluster.memory_limit(memory, read), read.sequence_length(sequence_length)
    cluster.check_plan_path(out)
    ranking = find_plans(
        read,
        devices=devices,
        global_batch=global_batch,
        memory_limit=limit,
        sequence_length=length,
        headroom=headroom,
        top=top,
        pipeline=whole_numbers("--pipeline", pipeline),
        data=whole_numbers("--data", data),
        tensor=whole_numbers("--tensor", tensor),
        micro_batch=whole_numbers("--micro-batch", micro_batch),
        sequence_parallel=sequence_parallel,
        shard=_names(shard),
        schedules=_names(schedule),
        recompute=recompute,
        progress=printing.show_progress,
    )
    printing.show_progress("")
    printing.show_heading(read, devices, global_batch, length, limit)
    printing.show_ranking(ranking, every_rejection=rejected)
    if not ranking.plans:
        raise UsageError(printing.why_no_plan(ranking, devices, len(read.kinds)))
    write_plan(out, ranking.plans[0], ranking=ranking)
    printing.show_written(out, ranking.plans[0])


def _names(text: str | None) -> list[str] | None:
    return text.replace(",", " ").split() if text else None
