"""Cuts a model, and compares the cut with the model's own forward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stageloom.core import UsageError, collect_auxiliary, get_backend
from stageloom.core._context import context_group
from stageloom.models._blocks import Cut
from stageloom.models._context import SplitRows
from stageloom.models._halves import in_halves
from stageloom.models._nested import leaves, map_leaves
from stageloom.models._outline import Call, Forward, Microbatch, Outline, Readout, outline_of, watching
from stageloom.models._own_tensors import fills_its_children, initialize_as_transformers, is_plain
from stageloom.models._probes import Probes, image_probes, pixel_keys, takes_images
from stageloom.models._readout import readout_of
from stageloom.models._record import Bare, Record, record
from stageloom.models._seams import find_seam
from stageloom.models._shapes import Lazy
from stageloom.models._towers import add_images, find_parts
from stageloom.models._twin import few_terms, twin_of

_HOST = torch.device("cpu")
_NO_BALANCING = (
    "sets output_router_logits, and the blocks give only the logits, so the routers' balancing loss would be lost. "
    "Set it to False, or use the trainer, which adds that loss."
)
#: The output, and its graph.
_Result = tuple[Tensor, list[Any]]


class _Run(NamedTuple):
    """What the twin's own forward has given."""

    training: bool
    microbatch: Microbatch
    result: _Result


def split(
    model: nn.Module,
    *,
    halves: bool = False,
    images: bool | None = None,
    sample: Microbatch | None = None,
    join_logits: bool = True,
) -> list[nn.Module]:
    """The blocks of a transformers language model: all before its first layer, each layer, and all after the last.

    A microbatch is a dict of the forward's arguments, and the last block gives the logits. The blocks hold the model's
    own modules, which may be on the meta device. A model that cannot be cut exactly is refused with a `UsageError`.

    With `halves`, each layer that allows it is two blocks, such as its attention and its MLP.

    An image-text model's tower is cut too. If it cannot be, the blocks take text alone, or with `images=True` the model
    is refused. `images=False` leaves the tower out. `sample` is a microbatch with images to use for made-up ones.

    Context ranks each get the whole rows' logits, or with `join_logits=False` those of their own tokens.
    """
    inner = [each for each in model.modules() if isinstance(each, PreTrainedModel)] if hasattr(model, "modules") else []
    if not inner:
        raise UsageError(f"split takes a transformers model, not a {type(model).__name__}")
    if getattr(inner[0].config.get_text_config(), "output_router_logits", False):
        raise UsageError(f"the model's config {_NO_BALANCING}")
    if sample is not None and (images is False or not isinstance(sample, Mapping) or not pixel_keys(sample)):
        raise UsageError("sample is for cutting a tower, so it must be a dict with pixel_values, and images not False")
    if images is None and sample is None and takes_images(model):
        try:
            outline = checked_outline(model, _logits, halves=halves, images=True)
        except UsageError as error:
            outline = checked_outline(model, _logits, halves=halves)
            outline.refusal = str(error)
    else:
        outline = checked_outline(model, _logits, halves=halves, images=bool(images or sample), sample=sample)
    seams = {
        index: seam
        for index, seam in outline.seams.items()
        if is_plain(model.get_submodule(seam.layer)) and not fills_its_children(model, seam.layer)
    }
    rows = SplitRows(inner[0], joins=join_logits)
    blocks = in_halves(rows.adopt(Cut(model, outline, partial(_logits, rows=rows)).blocks()), seams)
    initialize_as_transformers(model, blocks)
    return blocks


def _logits(model: nn.Module, microbatch: Microbatch, rows: SplitRows | None = None) -> Any:
    if microbatch.get("use_cache") or any(microbatch.get(key) is not None for key in ("cache", "past_key_values")):
        raise UsageError("blocks keep no cache of keys and values, so leave it and use_cache out of the microbatch")
    if microbatch.get("output_router_logits"):
        raise UsageError(f"the microbatch {_NO_BALANCING}")
    # The labels are for the loss function.
    arguments = {key: value for key, value in microbatch.items() if key != "labels"}
    if rows and context_group():
        arguments = rows.arguments(arguments)
    output = model(**arguments | {"use_cache": False, "return_dict": True})
    return output["logits"] if "logits" in output else output[0]


def checked_outline(
    model: nn.Module, forward: Forward, *, halves: bool = False, images: bool = False, sample: Microbatch | None = None
) -> Outline:
    """Found and checked on a twin, so the model's weights are neither read nor needed."""
    try:
        try:
            return _outline_on(_HOST, model, forward, halves, images, sample)
        except _OwnForwardError:  # Its kernels may be an accelerator's alone.
            if (device := get_backend().device) == _HOST:
                raise
            return _outline_on(device, model, forward, halves, images, sample)
    except UsageError as error:
        name = type(model).__name__ + " with images" * images
        raise UsageError(f"{name} cannot be cut exactly: {error}") from error.__cause__


class _OwnForwardError(UsageError):
    """The model has failed before it was cut."""


@contextmanager
def _blaming(kind: type[UsageError], what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise kind(f"{what} raises {type(error).__name__}: {error}") from error


def _outline_on(
    device: torch.device, model: nn.Module, forward: Forward, halves: bool, images: bool, sample: Microbatch | None
) -> Outline:
    with (
        torch.random.fork_rng([] if device == _HOST else [device], device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),  # There is no backward.
        _HOST,  # The caller may be building on the meta device.
        collect_auxiliary(),
    ):
        tokens = torch.arange(12, device=device) % 5 + 3
        padded = {"input_ids": tokens.view(3, 4), "attention_mask": (tokens.view(3, 4) < 7).long().cummin(1).values}
        plain = {"input_ids": tokens[:6].view(2, 3)}
        with _blaming(_OwnForwardError, "on a few tokens and made-up weights, its own forward"):
            twin = twin_of(model, device)
            modules = list(twin.modules())
            evaluated, calls = _own_results(twin.eval(), forward, padded)
            in_training, others = _own_results(twin.train(), forward, plain)
        runs = [_Run(True, plain, in_training), _Run(False, padded, evaluated)]
        unrun: list[Microbatch] = []
        if images:
            shown, unrun, image_calls = _image_runs(twin, forward, device, sample)
            runs += shown
        if modules != list(twin.modules()):
            raise UsageError("its forward replaces some of its modules, depending on the input")
        with _blaming(UsageError, "without its weights, the code around its layers"):
            outline = outline_of(twin, calls, others)
            if images:
                add_images(outline, twin, pixel_keys(runs[-1].microbatch), image_calls)
            microbatches = [runs[1][:2], runs[0][:2], *(run[:2] for run in runs[2:]), *((True, each) for each in unrun)]
            records = _assign(outline, twin, forward, microbatches)
            if outline.images:
                outline.images.parts.update(find_parts(outline, twin, records[1], records[2]))
            blocks = Cut(twin, outline, forward).blocks()

            def compare(some: Sequence[nn.Module]) -> list[list[Any]]:
                """What passes between the blocks in each run in training."""
                with few_terms(twin):
                    found = [(run, _compare(some, twin.train(run.training), *run[1:])) for run in runs]
                    for run, passed in (each for each in found if each[0].training):
                        _compare_apart(some, blocks[0].cut, twin.train(), run.microbatch, passed)
                return [passed for run, passed in found if run.training]

            passed, *_ = every = compare(blocks)
        counts = [[sum(type(leaf) is not str for leaf in leaves(state)) for state, _ in each[1:-1]] for each in every]
        outline.hands_on = [max(each) for each in zip(*counts, strict=True)]
        outline.is_random = any(not torch.equal(each[0][1], each[-1][1]) for each in every)
        if halves:
            with suppress(Exception):  # Whatever the halves get wrong, the layers stay whole.
                with few_terms(twin):
                    found = {each.index: find_seam(each, passed[each.index][0], plain) for each in blocks[1:-1]}
                if seams := {index: seam for index, seam in found.items() if seam}:
                    compare(in_halves(blocks, seams))
                    outline.seams = seams
        return outline


def _image_runs(
    twin: nn.Module, forward: Forward, device: torch.device, sample: Microbatch | None
) -> tuple[list[_Run], list[Microbatch], list[Call]]:
    """The twin's own runs with images, the microbatches that are too large for one, and the last run's calls."""

    def run(probes: Probes) -> tuple[list[_Run], list[Microbatch], list[Call]]:
        runs, calls = [], list[Call]()
        # Only other pixels show that a layer has left a tensor for the next. Padding stays zero.
        negated = {**probes.one, **{key: -probes.one[key] for key in pixel_keys(probes.one)}}
        other = negated if probes.is_large or probes.several is probes.one else probes.several
        for training, microbatch in [(True, probes.one), (False, other)]:
            result, calls = _own_results(twin.train(training), forward, microbatch)
            runs.append(_Run(training, microbatch, result))
        return runs, [probes.several] * probes.is_large, calls

    if sample is not None:
        given = map_leaves(lambda leaf: leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf, dict(sample))
        with _blaming(_OwnForwardError, "on the sample and made-up weights, its own forward"):
            return run(Probes(given, given))
    failure, probes = "", image_probes(twin, device)
    while True:
        with few_terms(twin):
            if (guess := next(probes, None)) is None:
                break
        try:
            return run(guess)
        except Exception as error:
            failure = f" ({type(error).__name__}: {error})"
    raise _OwnForwardError(
        f"its forward takes none of the layouts of images that are tried{failure}, so pass sample= with a microbatch "
        "from its processor"
    )


def _own_results(twin: nn.Module, forward: Forward, microbatch: Microbatch) -> tuple[_Result, list[Call]]:
    with few_terms(twin), torch.set_grad_enabled(twin.training), collect_auxiliary():
        _seed(microbatch, 0)
        with watching(twin, microbatch) as calls:
            output = forward(twin, dict(microbatch))
        if not output.isfinite().any():
            raise FloatingPointError("none of its logits is finite")
        return (output.detach(), _graph(output)), calls


def _graph(output: Tensor) -> list[Any]:
    """Equal graphs over equal values give equal gradients. A backward would start threads, which a fork loses."""
    numbers: dict[Any, int] = {output.grad_fn: 0}
    nodes, described = [output.grad_fn] if output.grad_fn else [], []
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None and source not in numbers:
                numbers[source] = len(nodes)
                nodes.append(source)
        sources = [(source and numbers[source], at) for source, at in node.next_functions]
        described.append((node.name(), id(getattr(node, "variable", None)), sources))
    return described


def _assign(
    outline: Outline, twin: nn.Module, forward: Forward, runs: Sequence[tuple[bool, Microbatch]]
) -> list[Record]:
    """Note what each block has to hold, and what follows the head."""
    holds: list[dict[str, None]] = [{} for _ in outline.by_block()]
    used, readouts, records = set[str](), set[Readout | None](), list[Record]()
    for training, microbatch in runs:
        found = record(twin.train(training), outline, forward, microbatch, {})
        records.append(found)
        kept = [*twin.buffers(), *(vars(twin.get_submodule(path)) for path in outline.outer)]
        if any(type(leaf) is Lazy for leaf in leaves(kept)):
            raise UsageError("the code around its layers keeps an activation in an attribute")
        readouts.add(readout_of(found, outline.head))
        for index, paths in enumerate(holds):
            for node in found.nodes[found.starts[index] : found.starts[index + 1]]:
                bare = [leaf for leaf in leaves((node.args, node.kwargs)) if type(leaf) is Bare]
                used |= {f"{leaf.path}.{leaf.name}".lstrip(".") for leaf in bare}
                paths |= dict.fromkeys(leaf.path for leaf in bare)
                if isinstance(node.target, str):
                    paths[node.target] = None
    outline.readout = readouts.pop() if len(readouts) == 1 else None
    outline.holds, outline.bare = [list(paths) for paths in holds], sorted(used)
    return records


def _compare(blocks: Sequence[nn.Module], twin: nn.Module, microbatch: Microbatch, expected: _Result) -> list[Any]:
    """Gives each block's input with the generator's state, and then the last one's output."""
    state: Any = microbatch
    passed = []
    with torch.set_grad_enabled(twin.training), collect_auxiliary():
        _seed(microbatch, 0)
        for block in blocks:
            passed.append((_copy(state), _random_state(microbatch)))
            state = block(state, microbatch)
    if not _agree(_copy(state), expected[0]):
        raise UsageError("its blocks give other logits than its own forward does")
    if _graph(state) != expected[1]:
        raise UsageError("its blocks give other gradients than its own forward does")
    return [*passed, (_copy(state), _random_state(microbatch))]


def _compare_apart(
    blocks: Sequence[nn.Module], cut: Cut, twin: nn.Module, microbatch: Microbatch, passed: list[Any]
) -> None:
    """As if each block had a rank of its own. After another microbatch and in reverse, none can hear from another."""
    for index, block in reversed(list(enumerate(blocks))):
        (state, random), (expected, _) = passed[index : index + 2]
        cut.forget()
        _generator(microbatch).set_rng_state(random)
        if not _agree(_copy(block(_copy(state), microbatch)), expected):
            raise UsageError(
                f"block {index} depends on more than its arguments, as on a tensor that an earlier layer has "
                "left in an attribute or an object"
            )


def _copy(state: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, state)


def _agree(found: Any, expected: Any) -> bool:
    """The operators and their order are the same, so only a kernel that sums in any order can make them differ."""
    found, expected = leaves(found), leaves(expected)
    return len(found) == len(expected) and all(map(_is_near, found, expected))


def _is_near(found: object, expected: object) -> bool:
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return type(found) is type(expected) and found == expected
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if torch.equal(found, expected) or not found.is_floating_point():
        return torch.equal(found, expected)
    slack = 8 * torch.finfo(found.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=slack, equal_nan=True)


def _generator(microbatch: Microbatch) -> Any:
    device = microbatch["input_ids"].device
    return torch if device == _HOST else torch.get_device_module(device)


def _random_state(microbatch: Microbatch) -> Tensor:
    return _generator(microbatch).get_rng_state()  # type: ignore[no-any-return]


def _seed(microbatch: Microbatch, seed: int) -> None:
    device = microbatch["input_ids"].device
    _generator(microbatch).set_rng_state(torch.Generator(device).manual_seed(seed).get_state())
