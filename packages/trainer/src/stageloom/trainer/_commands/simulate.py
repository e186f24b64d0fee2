"""`stageloom simulate`. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.trainer._commands import _options as options
from stageloom.trainer._config.checks import whole_numbers


def simulate(
    profile: options.ProfileFile,
    global_batch: options.GlobalBatch,
    pipeline: Annotated[int, typer.Option(help="Pipeline ranks.")] = 1,
    data: Annotated[int, typer.Option(help="Data-parallel replicas.")] = 1,
    tensor: Annotated[int, typer.Option(help="Tensor-parallel ranks.")] = 1,
    expert: Annotated[int, typer.Option(help="Expert-parallel ranks, for Tinker's profiles.")] = 1,
    micro_batch: Annotated[int, typer.Option(help="Sequences in a microbatch.")] = 1,
    sequence_parallel: Annotated[bool | None, typer.Option(help="By default, wherever the profile has it.")] = None,
    shard: Annotated[str, typer.Option(help="What the replicas share out: none, optimizer or weights.")] = "none",
    schedule: Annotated[str, typer.Option(help=f"{options.SCHEDULES}.")] = "auto",
    recompute: options.Recompute = None,
    stages_per_rank: options.StagesPerRank = None,
    split: options.Split = None,
    memory: options.Memory = None,
    sequence_length: options.SequenceLength = None,
    devices_per_node: options.PerNode = None,
    within_node: options.WithinNode = None,
    between_nodes: options.BetweenNodes = None,
    out: Annotated[Path | None, typer.Option(help="Write it as a plan.", readable=False)] = None,
) -> None:
    """Price one layout of a model, stage by stage.

    \b
    Example:
      stageloom profile examples/llama-70b.json --device h100 --sequence-lengths 8192 --out runs/70b
      stageloom simulate runs/70b --global-batch 64 --pipeline 4 --data 4 --tensor 8 --shard optimizer --schedule 1f1b
    """
    from stageloom.profiler import Layout, price, write_plan
    from stageloom.trainer._workflows.profile import cluster, printing

    counts = whole_numbers("--split", split)
    layout = Layout(
        pipeline=pipeline,
        data=data,
        tensor=tensor,
        expert=expert,
        micro_batch=micro_batch,
        sequence_parallel=sequence_parallel,
        shard=shard,
        schedule=schedule,
        recompute=recompute,
        stages_per_rank=stages_per_rank,
        split=tuple(counts) if counts else None,
    )
    read = cluster.on_cluster(profile, devices_per_node, within_node, between_nodes)
    limit = cluster.memory_limit(memory, read)
    if out:
        cluster.check_plan_path(out)
    plan = price(read, layout, global_batch=global_batch, sequence_length=sequence_length, memory_limit=limit)
    printing.show_heading(read, layout.devices, global_batch, plan.sequence_length, limit)
    printing.show_itemised(plan)
    if out:
        write_plan(out, plan)
        printing.show_written(out, plan)
