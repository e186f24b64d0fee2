"""Profiles whose figures are round, so that a test can work out its answer by hand."""

from stageloom.profiler import Link, Network, Profile
from stageloom.profiler._internal import BlockProfile, Measurement, Setting

FREE = Link.of(1e24, latency=0)
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def block(time=1.0, **fields):
    times = dict.fromkeys(("forward", "backward_input", "backward_weight", "recompute"), time)
    return BlockProfile(**{**times, **fields})


def profile(kinds, counts=None, *, link=FREE, **fields):
    """`kinds` is a dict of blocks, or one such dict for each microbatch size."""
    sizes = kinds if isinstance(next(iter(kinds)), int) else {1: kinds}
    measurements = tuple(
        Measurement(setting=Setting(sequence_length=8, micro_batch=rows), tokens=8 * rows, kinds=each)
        for rows, each in sizes.items()
    )
    blocks = tuple((kind, (counts or {}).get(kind, 1)) for kind in measurements[0].kinds)
    given = {"source": "estimated", "network": Network(within_node=link), **fields}
    return Profile(blocks=blocks, measurements=measurements, **given)
