"""For a backward that autograd cannot differentiate."""

from stageloom.core._errors import UsageError


def refuse_create_graph(operator: str, instead: str) -> None:
    """torch's `once_differentiable` drops the second derivative silently when the incoming gradient is a constant."""
    import torch

    if torch.is_grad_enabled():
        raise UsageError(f"{operator} has no second derivative, so it cannot be used with create_graph=True. {instead}")
