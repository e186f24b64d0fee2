"""`model.compile`: torch.compile on each layer, with whatever reads the documents' lengths kept out of its sight.

Layers of a kind share their graphs, for any length and any documents. One row, several rows and evaluation each have
their own. The first and last blocks, and those that an objective adds, are not compiled.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.fx.experimental import _config as shapes_config
from transformers import AttentionInterface, AttentionMaskInterface

from stageloom.core import UsageError, current_step, get_backend
from stageloom.core.devices import TorchOperators
from stageloom.models._internal import Block
from stageloom.models._rows import by_document
from stageloom.models._rows.attention import BACKEND, OWN, operators
from stageloom.models._rows.masks import LayerMask, RowMask
from stageloom.models._rows.probing import Forward, set_forward
from stageloom.schedules._internal import is_experts
from stageloom.trainer._model import computed
from stageloom.trainer._model.blocks import ExpertsBlock

#: Each rank compiles for itself, so a pool of workers would only crowd the cores. Dropout draws as it does uncompiled.
COMPILER: dict[str, Any] = {"options": {"compile_threads": 1, "fallback_random": True}}
#: For each function: the kinds of layer, training or not, with gradients or not, and one row or token or several.
_MOST_GRAPHS = 64


def check_compiler() -> None:
    """In the launching process."""
    from torch._inductor import cpp_builder
    from torch._inductor.codegen.common import get_scheduling_for_device, init_backend_registration
    from torch.utils._triton import has_triton_package

    backend = get_backend()
    init_backend_registration()
    if get_scheduling_for_device(backend.name) is None:
        raise UsageError(f"model.compile does not work on the {backend.name} backend. Leave it out.")
    if backend.device_count() and not has_triton_package():
        raise UsageError("model.compile needs the triton package on an accelerator. Install it, or leave the key out.")
    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        raise UsageError("model.compile needs a C++ compiler. Install g++, or name one in the variable CXX.") from None


def compile_layers(blocks: Sequence[nn.Module]) -> None:
    """In place, so that modules and parameters keep their names."""
    _trace_plain_operators()
    done: set[nn.Module] = set()  # Blocks may share a layer.
    for block in blocks:
        cut: Any = block.block if isinstance(block, ExpertsBlock) else block
        routers = block._balancing.routers if isinstance(block, ExpertsBlock) and block._balancing else ()
        if isinstance(cut, Block):
            for layer in {part for path, part in cut.parts().items() if path in cut.cut.outline.layers} - done:
                _compile(layer, [name.rpartition(".")[2] for name, _ in routers])
                done.add(layer)
        elif block not in done:
            _compile_forward(block)
            done.add(block)


def _compile(module: nn.Module, routers: Sequence[str]) -> None:
    kind: type = type(module)
    if _reads_mask(kind):
        for name, child in module.named_children():
            if not _is_mixture(name, child, routers) and not _is_ours(child):
                _compile(child, routers)
        return
    _hide_parts(module, routers)
    _compile_forward(module)


def _compile_forward(module: nn.Module) -> None:
    # A precision policy gives modules an object as their forward. Dynamo would make each layer's graph for those very
    # objects, but of a method it looks only at the function.
    for part in [*module.modules()][1:]:
        if (forward := vars(part).get("forward")) and inspect.isfunction(type(forward).__call__):
            part.forward = forward.__call__
    set_forward(module, _compiled(type(module).forward))


def _hide_parts(module: nn.Module, routers: Sequence[str]) -> None:
    """What runs once for each document or expert, or has hooks that change with each call, is left uncompiled."""
    config: Any = getattr(module, "config", None)
    if getattr(config, "_attn_implementation", None) in (BACKEND, OWN):
        config._attn_implementation = _opaque_attention(config._attn_implementation)
    for name, child in module.named_children():
        kind: type = type(child)
        if _is_mixture(name, child, routers) or _is_ours(child) or _reads_mask(kind):
            child.__class__ = _opaque_class(kind)
        else:
            _hide_parts(child, routers)


def _is_mixture(name: str, module: nn.Module, routers: Sequence[str]) -> bool:
    return name in ("experts", *routers) or is_experts(module) or hasattr(module, "experts")


def _is_ours(module: nn.Module) -> bool:
    """Whether its forward is one that goes by document, or that computes a weight."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and code.co_filename in (by_document.__file__, computed.__file__)


@cache
def _reads_mask(kind: Any) -> bool:
    """Whether its forward does more with a mask than hand it to a child or to the attention function."""
    if not any("mask" in name for name in inspect.signature(kind.forward).parameters):
        return False
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))))
    except (OSError, SyntaxError):
        return True
    masks = {node for node in nodes if isinstance(node, ast.Name) and "mask" in node.id}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        if name == "attention_interface" or (owner == "self" and not hasattr(kind, name)):
            masks.difference_update(call.args, (keyword.value for keyword in call.keywords))
    return bool(masks)


class _Sealed:
    """A mask on its way through compiled code. Dynamo would trace its class, and make a graph for its lengths."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask


def _seal(value: Any) -> Any:
    return _Sealed(value) if isinstance(value, RowMask | LayerMask) else value


def _unseal(value: Any) -> Any:
    return value.mask if isinstance(value, _Sealed) else value


def _call(function: Forward, change: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*map(change, args), **{name: change(value) for name, value in kwargs.items()})


def _opaque(function: Forward) -> Forward:
    def opaque(*args: Any, **kwargs: Any) -> Any:
        output = _call(function, _unseal, args, kwargs)
        return tuple(map(_standalone, output)) if type(output) is tuple else _standalone(output)

    hidden: Forward = torch.compiler.disable(opaque)
    return hidden


def _standalone(value: Any) -> Any:
    """A graph is made for its input's strides and for what that is a view of, which vary with the documents."""
    if type(value) is Tensor and (value._base is not None or not value.is_contiguous()):
        return value.clone(memory_format=torch.contiguous_format)
    return value


@cache
def _opaque_class(kind: Any) -> type:
    """`__call__` has the hooks in it too."""
    return type(kind.__name__, (kind,), {"__call__": _opaque(kind.__call__)})


@cache
def _opaque_attention(name: str) -> str:
    AttentionInterface.register(f"{name}_opaque", _opaque(AttentionInterface()[name]))
    AttentionMaskInterface.register(f"{name}_opaque", AttentionMaskInterface()[name])
    return f"{name}_opaque"


@cache
def _trace_plain_operators() -> None:
    @torch.compiler.substitute_in_graph(operators)
    def _(operand: Tensor) -> TorchOperators:
        """The compiler fuses plain torch across operators, which it cannot do with a backend's own."""
        return TorchOperators()


@contextmanager
def _hiding_gradients(layer: nn.Module) -> Iterator[None]:
    """Dynamo gives up at a 16-bit parameter that has an fp32 gradient, so it is shown none while it compiles."""
    kept: list[tuple[Tensor, Tensor | None]] = []

    def hide(_: object) -> None:
        for parameter in layer.parameters():
            kept.append((parameter, parameter.grad))
            parameter.grad = None

    def restore(_: object) -> None:
        for parameter, gradient in kept:
            parameter.grad = gradient
        kept.clear()

    callback_handler.register_start_callback(hide)
    callback_handler.register_end_callback(restore)
    try:
        yield
    finally:
        callback_handler.remove_start_callback(hide)
        callback_handler.remove_end_callback(restore)


@cache
def _compiled(own: Forward) -> Forward:
    """The class's forward, since `module.compile()` does not last into the copies that the profiler measures."""
    compiled = torch.compile(own, dynamic=True, **COMPILER)

    @wraps(compiled)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if current_step() is None:  # A single pass, such as muP's probe, would not repay compiling.
            return own(self, *args, **kwargs)
        try:
            with (
                torch._dynamo.config.patch(
                    recompile_limit=_MOST_GRAPHS, fail_on_recompile_limit_hit=True, specialize_float=True
                ),
                # Or a length that happens to equal a width would be taken to equal it always.
                shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                _hiding_gradients(self),
            ):
                return _call(compiled, _seal, (self, *args), kwargs)
        except FailOnRecompileLimitHit:
            raise UsageError(
                f"model.compile has compiled {type(self).__name__} {_MOST_GRAPHS} times, since its code depends on "
                "values that keep changing. TORCH_LOGS=recompiles names them. Put that code under "
                "torch.compiler.disable, or leave model.compile out."
            ) from None

    return forward
