"""Made-up microbatches with images, in the layouts that a forward's argument names and a config's sizes suggest."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stageloom.models._nested import map_leaves
from stageloom.models._outline import Microbatch

#: Heights and widths, in the smallest steps that the model takes, where it takes more than one size.
_Sizes = Sequence[tuple[int, int]]
_Layout = Callable[[_Sizes], dict[str, Tensor]]
_ONE, _SEVERAL = [(1, 2)], [(2, 1), (1, 1), (2, 3)]
#: With more pixel values than this in one image, a run on several would take too long.
_LARGE = 1 << 17
_MOST_TILES = 10


class Probes(NamedTuple):
    """One image in one row, and several in a row beside a shorter one with none."""

    one: Microbatch
    several: Microbatch
    is_large: bool = False


def takes_images(model: nn.Module) -> bool:
    return "pixel_values" in _arguments(_inner(model).forward)


def pixel_keys(microbatch: Microbatch) -> tuple[str, ...]:
    floating = (key for key, each in microbatch.items() if isinstance(each, Tensor) and each.is_floating_point())
    return tuple(key for key in floating if "pixel_values" in key)


def image_probes(twin: nn.Module, device: torch.device) -> Iterator[Probes]:
    """For each layout that the model's `get_image_features` takes. That also says how many tokens an image needs."""
    model = _inner(twin)
    for layout in _layouts(model.config, _arguments(model.forward)):
        probes = None
        with suppress(Exception):  # A wrong guess may fail in any way.
            one, several = (map_leaves(lambda each: each.to(device), layout(sizes)) for sizes in (_ONE, _SEVERAL))
            if is_large := one["pixel_values"].numel() > _LARGE:
                _fuse_attention(model)
            counts = _token_counts(model, one)
            more = counts * len(_SEVERAL) if is_large else _token_counts(model, several)
            probes = Probes(_with_text(model, one, counts, 1), _with_text(model, several, more, 2), is_large)
        if probes:
            yield probes


def _inner(model: nn.Module) -> Any:
    return next(each for each in model.modules() if isinstance(each, PreTrainedModel))


def _arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _layouts(config: Any, names: set[str]) -> Iterator[_Layout]:
    """Those with small images come first."""
    configs = [getattr(config, "vision_config", None), config]

    def size(*keys: str, default: int = 1) -> int:
        found = next((value for each in configs for key in keys if (value := getattr(each, key, None))), default)
        return int(found[-1] if isinstance(found, Sequence) else found)

    patch, side, channels = size("patch_size"), size("image_size"), size("num_channels", "in_channels", default=3)
    merge = size("spatial_merge_size", "merge_kernel_size", "merge_size", "pooling_kernel_size", "downsample_factor")
    merge = max(merge, 2)
    frames, pixels = (
        size("temporal_patch_size", "patch_temporal"),
        partial(torch.randn, generator=torch.Generator().manual_seed(0)),
    )

    def patches(shape: tuple[int, ...], sizes: _Sizes) -> dict[str, Tensor]:
        grids = torch.tensor([(1, height * merge, width * merge) for height, width in sizes])
        found = {"pixel_values": pixels(int(grids.prod(1).sum()), *shape), "image_grid_thw": grids}
        return found | ({"image_merge_sizes": torch.full((len(sizes),), merge)} if "image_merge_sizes" in names else {})

    def padded_patches(patch: int, merge: int, sizes: _Sizes) -> dict[str, Tensor]:
        grids = torch.tensor(sizes) * merge
        places = torch.arange(int(grids.prod(1).max())).expand(len(sizes), -1)
        is_real, widths = places < grids.prod(1, keepdim=True), grids[:, 1:]
        positions = torch.stack([places % widths, places // widths], -1).where(is_real[..., None], -1)
        found = {"spatial_shapes": grids, "pixel_attention_mask": is_real.long(), "image_position_ids": positions}
        return {"pixel_values": pixels(*places.shape, channels * patch**2)} | {k: found[k] for k in names & {*found}}

    def padded(sizes: _Sizes) -> dict[str, Tensor]:
        each = torch.tensor(sizes) * merge * patch
        return {"pixel_values": pixels(len(sizes), channels, *each.amax(0).tolist()), "image_sizes": each}

    def squares(sizes: _Sizes) -> dict[str, Tensor]:
        return {"pixel_values": pixels(len(sizes), channels, side, side)}

    def strip(sizes: _Sizes) -> dict[str, Tensor]:
        """All the patches side by side. They may be merged twice."""
        grids = torch.tensor(sizes) * merge**2
        return {"pixel_values": pixels(1, channels, patch, patch * int(grids.prod(1).sum())), "target_sizes": grids}

    def by_row(masked: int, sizes: _Sizes) -> dict[str, Tensor]:
        """The second row's are padding. The mask has `masked` dimensions."""
        values = pixels(min(len(sizes), 2), len(sizes), channels, side, side)
        values[1:] = 0
        mask = (values[:, :, 0] if masked == 4 else values[:, :, 0, 0, 0]) != 0
        return {"pixel_values": values} | ({"pixel_attention_mask": mask} if "pixel_attention_mask" in names else {})

    def tiles(sizes: _Sizes) -> dict[str, Tensor]:
        values = pixels(len(sizes), 1, channels, side, side).expand(-1, _MOST_TILES, -1, -1, -1)
        return {"pixel_values": values, "image_sizes": torch.full((len(sizes), 2), side)}

    if "image_grid_thw" in names:
        shapes = [(channels * frames * patch**2,), (channels * patch**2,), (channels, patch, patch)]
        yield from (partial(patches, shape) for shape in dict.fromkeys([*shapes, (frames, patch, patch, channels)]))
    if names & {"spatial_shapes", "image_position_ids"}:
        yield from (partial(padded_patches, *each) for each in ((patch, merge), (patch * merge, 1)))
    if "target_sizes" in names:
        yield strip
    yield from [padded, squares, tiles] if "image_sizes" in names else [squares]
    yield from (partial(by_row, masked) for masked in (4, 2)[: 1 + ("pixel_attention_mask" in names)])


def _fuse_attention(model: nn.Module) -> None:
    """The scores between all of a large image's patches would take gigabytes."""
    text = _inner(model).config.get_text_config()
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and each.config is not text and not each.config.sub_configs:
            each.config._attn_implementation = "sdpa" if each._supports_sdpa else each.config._attn_implementation


def _token_counts(model: Any, images: dict[str, Tensor]) -> list[int]:
    owner = next(each for each in (model.base_model, model) if hasattr(each, "get_image_features"))
    wanted = _arguments(owner.get_image_features) | {"pixel_values"}
    with torch.no_grad():
        found = owner.eval().get_image_features(**{k: v for k, v in images.items() if k in wanted}, return_dict=True)
    features = found.pooler_output
    if isinstance(features, Tensor) and features.ndim == 2:
        shares = images["image_grid_thw"].prod(1).tolist() if "image_grid_thw" in images else [1]
        return [len(features) * share // sum(shares) for share in shares]
    return [math.prod(each.shape[:-1]) for each in features if each.numel()]


def _with_text(model: Any, images: dict[str, Tensor], counts: list[int], rows: int) -> Microbatch:
    names, device = _arguments(model.forward), images["pixel_values"].device
    is_image = torch.tensor([flag for count in counts for flag in (0, *[1] * count)] + [0, 0], device=device)
    places = torch.arange(len(is_image), device=device)
    types = torch.stack([is_image, 0 * is_image][:rows])
    found: dict[str, Any] = {"input_ids": torch.where(types > 0, model.config.image_token_id, places % 5 + 3)}
    found |= {"attention_mask": torch.stack([places >= 0, places < 3][:rows]).long()}
    found |= dict.fromkeys(names & {"token_type_ids", "mm_token_type_ids"}, types)
    if len(places) > 128 and "logits_to_keep" in names:  # With a real vocabulary, all the logits are large.
        found["logits_to_keep"] = 8
    return found | images
