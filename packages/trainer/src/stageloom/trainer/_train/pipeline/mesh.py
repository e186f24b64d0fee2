"""A run's ranks as one mesh. Tensor ranks are neighbours, since they talk the most."""

from functools import cache

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stageloom.core import get_backend
from stageloom.trainer._train.configs.parallel import ParallelConfig


def build_mesh(config: ParallelConfig) -> DeviceMesh | None:
    """None for a pipeline alone. Every rank calls this."""
    if config.ranks == config.pipeline:
        return None
    inner = {"expert": config.expert, "context": config.context}
    sizes = {
        "pipeline": config.pipeline,
        "data": config.data // config.expert,
        **{name: size for name, size in inner.items() if size > 1},
        "tensor": config.tensor,
    }
    return _mesh(dist.group.WORLD, tuple(sizes.values()), tuple(sizes))


def stage_group(config: ParallelConfig) -> dist.ProcessGroup | None:
    """The ranks that hold the same blocks as this one, or None if it is alone. Every rank calls this."""
    if config.ranks == config.pipeline:
        return None
    shape = config.pipeline, config.ranks // config.pipeline
    return _mesh(dist.group.WORLD, shape, ("pipeline", "stage")).get_group("stage")


@cache
def _mesh(_world: object, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    """Its groups last as long as the default one, so a sweep's runs share them."""
    return init_device_mesh(get_backend().device.type, shape, mesh_dim_names=names)
