"""What splitting the backward costs: I plus W against plain autograd's one backward, on the same kernels."""

import argparse
import statistics
import time
from collections import defaultdict

import torch
from _rounds import ratio
from _transformer import Layer
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

from stageloom.schedules import Pipeline, Schedule
from stageloom.schedules._runtime.pipeline import executor

SHAPES = [(32, 16, 4), (32, 16, 16), (256, 128, 4)]


class Clock:
    def __init__(self):
        self.seconds = defaultdict(list)

    def time(self, name, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        self.seconds[name].append(time.perf_counter() - start)
        return result


def compare(hidden, sequence, layers, rounds):
    model = nn.Sequential(*(Layer(hidden) for _ in range(layers)))
    x = torch.randn(2, sequence, hidden)
    clock = Clock()

    def plain():
        output = model(x.clone().requires_grad_())
        clock.time("B", output.backward, torch.ones_like(output))

    def torchs():
        inputs = x.clone().requires_grad_()
        outputs = [model(inputs) * 1]
        gradients = [torch.ones_like(outputs[0])]
        _, groups = clock.time("torch I", stage_backward_input, outputs, gradients, [inputs], model.parameters())
        clock.time("torch W", stage_backward_weight, model.parameters(), groups)

    # The layers are a middle stage, whose operations are timed inside a real step.
    schedule = Schedule([(0, 1, 0), (1, 2, 0), (2, 3, 0)], [["0F0", "1F0", "2F0", "2B0", "1I0", "1W0", "0B0"]])
    pipe = Pipeline([nn.LayerNorm(hidden), model, nn.LayerNorm(hidden)], schedule, kernels={})
    perform = executor._perform

    def ours():
        executor._perform = lambda runner, op, *rest: clock.time(str(op), perform, runner, op, *rest)
        pipe.step([x], lambda output, _: (output[0].square().sum(), 1), lambda _: 1)
        executor._perform = perform

    for _ in range(rounds + 3):
        for run in (plain, ours, torchs):
            run()
    seconds = {name: times[3:] for name, times in clock.seconds.items()}
    split, peer = (
        [i + w for i, w in zip(seconds[a], seconds[b], strict=True)]
        for a, b in (("1I0", "1W0"), ("torch I", "torch W"))
    )
    milliseconds = [
        f"{name[-2] if name != 'B' else name} {statistics.median(seconds[name]) * 1e3:.2f}"
        for name in ("B", "1I0", "1W0")
    ]
    print(f"hidden {hidden}, sequence {sequence}, {layers} layers: {', '.join(milliseconds)} ms")
    print(f"  (I + W) / B: ours {ratio(split, seconds['B'])}, torch's {ratio(peer, seconds['B'])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    torch.set_num_threads(1)
    for shape in SHAPES:
        compare(*shape, parser.parse_args().rounds)
