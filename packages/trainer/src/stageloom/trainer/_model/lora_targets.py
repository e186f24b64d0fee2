"""Which parts of a model can be adapted, found from its structure alone."""

import dis
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.models._rows.probing import is_near, on_the_side

#: peft's name for the default targets.
ALL_LINEAR = "all-linear"
_ROUTER = re.compile(r"router|(^|[._])gate(\.|$)")
_NOT_THE_VALUES = re.compile(r"dtype|device|shape|size|is_\w+")


class Structure:
    """The paths of a language model's parts. Make it before any of them is wrapped."""

    def __init__(self, model: Any, adapted: Sequence[str] | None = None) -> None:
        """`adapted` has the paths of the parts that are to have adapters, for a model that is trained on images."""
        paths = {module: path for path, module in model.named_modules()}
        # ModernBERT's head is named decoder.
        decoder = model.base_model if model.get_decoder() is model.get_output_embeddings() else model.get_decoder()
        self.decoder: str = paths[decoder]
        self.embedding: str = paths[model.get_input_embeddings()]
        self.head: str | None = paths.get(model.get_output_embeddings())
        self.is_tied = bool(self.head) and model.get_output_embeddings().weight is model.get_input_embeddings().weight
        # Adapters of their own could not be merged into a weight that several layers share.
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        inside = {
            path: module
            for path, module in _in_layers(decoder, self.decoder)
            if all(uses[parameter] == 1 for parameter in module.parameters(recurse=False))
        }
        arrays = [
            (path, f"{path}.{name}", parameter.dim())
            for path, module in inside.items()
            if not isinstance(module, nn.Linear | Conv1D)
            for name, parameter in module.named_parameters(recurse=False)
        ]
        mixed = {path for path, module in inside.items() if "expert" in f"{path} {type(module).__name__}".lower()}
        routing = {path for path in inside if mixed and _ROUTER.search(path)}
        #: The linear layers within its layers, but for routers.
        self.linears = [p for p, each in inside.items() if isinstance(each, nn.Linear | Conv1D) and p not in routing]
        #: The language model's own, whichever parts are adapted.
        self.quantizable, self._adapted = self.linears, adapted
        if adapted is not None:
            others = (
                p for each, p in paths.items() if isinstance(each, nn.Linear) and not self.is_in_language_model(p)
            )
            self.linears = [*(path for path in others if is_within(path, adapted)), *self.linears]
        #: The parameters that hold a matrix for each expert.
        self.experts = [name for path, name, dim in arrays if dim == 3 and path in mixed and path not in routing]
        self.routers = [name for path, name, dim in arrays if dim == 2 and path in routing]
        #: An adapter on one of these would be passed over, since the model reads its weight without calling it.
        self.bypassed = {path for path in self.linears if _is_read(model, f"{path}.weight")}
        self.bypassed |= {name for name in (*self.experts, *self.routers) if _is_read(model, name)}
        #: These do more than a product or a look-up, so an adapter beside one is no change to its weight.
        self.unusual = {path for path in (*self.linears, *self.ends) if not _is_usual(model.get_submodule(path))}

    @property
    def ends(self) -> list[str]:
        return [path for path in (self.embedding, self.head) if path]

    def targets(self, wanted: Sequence[str]) -> list[str]:
        """The modules and the parameters that model.lora_targets names."""
        modules, parameters = (
            [name for name in names if self._adapted is None or is_within(name, self._adapted)]
            for names in ([*self.linears, *self.ends], [*self.experts, *self.routers])
        )
        usual = [path for path in modules if path not in (*self.ends, *self.bypassed, *self.unusual)]
        chosen: set[str] = set()
        for name in wanted or [ALL_LINEAR]:
            # A name such as down_proj means the experts' only where no linear layer has it.
            found = (usual if name == ALL_LINEAR else ending_in(modules, name)) or [
                each for each in parameters if ending_in([each, each.rpartition(".")[0]], name)
            ]
            if not found and (name != ALL_LINEAR or self._adapted is None):
                known = [path.rpartition(".")[2] for path in (*usual, *self.ends)]
                known += [".".join(each.split(".")[-2:]) for each in self.experts]
                raise UsageError(
                    f"model.lora_targets has {name!r}, which is nothing that can be adapted in this model. "
                    f"Choose from {', '.join(dict.fromkeys(known))}."
                )
            chosen.update(found)
        return self.checked(chosen, "model.lora_targets")

    def checked(self, chosen: set[str], where: str) -> list[str]:
        """In the model's order."""
        known = [*self.linears, *self.ends, *self.experts, *self.routers]
        if unknown := sorted(chosen.difference(known)):
            raise UsageError(
                f"{where} adapts {unknown[0]}, which is nothing that can be adapted in this language model"
            )
        if bypassed := sorted(chosen & self.bypassed):
            raise UsageError(
                f"{where} adapts {bypassed[0]}, whose weight the model reads without calling it, so that the adapter "
                "would do nothing. Leave it out, or train it whole with model.lora_modules_to_save."
            )
        self.check_usual(chosen, f"{where} adapts")
        return [name for name in known if name in chosen]

    def check_usual(self, paths: Iterable[str], what: str) -> None:
        if unusual := sorted(self.unusual.intersection(paths)):
            raise UsageError(
                f"{what} {unusual[0]}, which does more with its weight than a product or a look-up, so that the "
                "result could not be merged. Train it whole with model.lora_modules_to_save."
            )

    def is_in_language_model(self, path: str) -> bool:
        return path in self.ends or not self.decoder or is_within(path, [self.decoder])


def ending_in(paths: Sequence[str], name: str) -> list[str]:
    return [path for path in paths if f".{path}".endswith(f".{name}")]


def is_within(name: str, paths: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def _in_layers(decoder: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The layers are in the lists nearest the top. A tower inside the decoder has its own further down."""
    lists = {
        path: module
        for path, module in decoder.named_modules(prefix=prefix)
        if isinstance(module, nn.ModuleList) and any(list(each.children()) for each in module)
    }
    depth = min((path.count(".") for path in lists), default=0)
    for path, layers in lists.items():
        if path.count(".") == depth:
            yield from layers.named_modules(prefix=path)


def _is_usual(module: Any) -> bool:
    """A subclass with a forward of its own is tried on a narrow weight. An embedding may have an `embed_scale`."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward, nn.Embedding.forward):
        return True
    if {name for name, _ in module.named_parameters()} - {"weight", "bias"}:
        return False
    with on_the_side(), torch.no_grad():
        tensors = {name: torch.tensor(2.0) for name, _ in module.named_buffers()}
        if isinstance(module, nn.Embedding):
            x, tensors["weight"] = torch.tensor([[1]]), torch.randn(4).expand(module.num_embeddings, 4)
            expected = tensors["weight"][x] * tensors.get("embed_scale", getattr(module, "embed_scale", 1))
        else:
            x, tensors["weight"] = torch.randn(2, 3, 4), torch.randn(8, 4)
            tensors |= {} if getattr(module, "bias", None) is None else {"bias": torch.randn(8)}
            expected = nn.functional.linear(x, tensors["weight"], tensors.get("bias"))
        try:
            return is_near(torch.func.functional_call(module, tensors, x), expected)
        except Exception:  # It counts on its own sizes.
            return False


def _is_read(model: nn.Module, name: str) -> bool:
    """Whether the code of a module above the parameter's own reads its values, on any path and on any device."""
    *path, own = name.split(".")
    above = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return any((path[-1], own) in _reads(kind) for module in above for kind in type(module).__mro__)


@cache
def _reads(kind: type) -> set[tuple[str, str]]:
    """Each `.a.b` in the class's methods, but for those that only set it up."""
    functions = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
    codes = [each.__code__ for each in functions if not re.search("init|reset|tie_|load_", each.__name__)]
    found = set()
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        names = [each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for each in steps]
        uses = zip(pairwise(names), names[2:], strict=False)
        found |= {pair for pair, after in uses if not _NOT_THE_VALUES.fullmatch(after)}
    return found
