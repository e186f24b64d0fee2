"""An optimizer step on sharded bf16 weights, which are compared with their masters first, beside one on plain ones."""

import argparse
import statistics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks._rounds import alternate, ratio
from stageloom.core.testing import run_ranks
from stageloom.precision import MasterWeights


def optimizer_for(weights):
    parameters = [nn.Parameter(weight) for weight in weights]
    optimizer = MasterWeights(torch.optim.AdamW(parameters, fused=True))
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter, dtype=torch.float32)
    optimizer.step()
    return optimizer


def compare(rounds):
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = [torch.randn(1024, 1024).bfloat16() for _ in range(8)]
    plain = optimizer_for(weight.clone() for weight in weights)
    sharded = optimizer_for(DTensor.from_local(weight, mesh, [Shard(0)]) for weight in weights)
    timed = alternate({"plain": plain.step, "sharded": sharded.step}, rounds)
    milliseconds = 1e3 * statistics.median(timed["plain"])
    return f"plain: {milliseconds:.1f} ms; sharded over plain: {ratio(timed['sharded'], timed['plain'])}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    print(run_ranks(compare, 1, parser.parse_args().rounds)[0])
