"""What the trainer needs of torch's private API."""

from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["has_gradient_hooks", "location", "tree_leaves", "tree_map_only"]


def location(file: str, offset: int, length: int) -> object:
    """torch keeps a checkpoint's index as a pickle. Ours is JSON, and building torch's from it takes this class."""
    return _StorageInfo(file, offset, length)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
