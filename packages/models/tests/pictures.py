"""Microbatches with images for six tiny models, laid out as their processors do. `split`'s own guesses play no part."""

import torch
from torch.nn.functional import pad

TYPES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "mistral3", "idefics3")
IMAGE = 119
#: For each microbatch and row, its images' heights and widths in steps of 8 pixels. The first has none.
STEP = [[[], []], [[(4, 3), (1, 2)], [], [(2, 2)]], [[(3, 4)]], [[]], [[], [(1, 1), (2, 4), (4, 1)]]]


def microbatch(model_type, rows, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    fixed = {"llava": 64, "gemma3": 4, "idefics3": 16}.get(model_type)
    tokens = []
    for row in rows:
        counts = [fixed or height * width for height, width in row]
        text = torch.randint(3, 100, (len(row) + 1, 3 + len(tokens)), generator=generator).tolist()
        tokens.append(
            [each for words, count in zip(text, [*counts, 0], strict=True) for each in words + [IMAGE] * count]
        )
    ids = torch.tensor([row + [0] * (max(map(len, tokens)) - len(row)) for row in tokens])
    found = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    found["labels"] = torch.randint(3, 100, ids.shape, generator=generator)
    if model_type == "gemma3" or model_type.startswith("qwen"):
        found["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    sizes = [size for row in rows for size in row]
    if not sizes:
        return found

    def pixels(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    def padded(size, height, width):
        return pad(pixels(3, 8 * size[0], 8 * size[1]), (0, width - 8 * size[1], 0, height - 8 * size[0]))

    if model_type.startswith("qwen"):
        grids = torch.tensor([(1, 2 * height, 2 * width) for height, width in sizes])
        return found | {"pixel_values": pixels(int(grids.prod(1).sum()), 96), "image_grid_thw": grids}
    if model_type == "mistral3":
        each = 8 * torch.tensor(sizes)
        values = torch.stack([padded(size, *each.amax(0).tolist()) for size in sizes])
        return found | {"pixel_values": values, "image_sizes": each}
    if model_type == "idefics3":
        filled = [row + [(0, 0)] * (max(map(len, rows)) - len(row)) for row in rows]
        values = torch.stack([torch.stack([padded(size, 32, 32) for size in row]) for row in filled])
        return found | {"pixel_values": values, "pixel_attention_mask": (values != 0).any(2)}
    return found | {"pixel_values": pixels(len(sizes), 3, 32, 32)}


def step_of(model_type, dtype=torch.float32, layout=STEP):
    return [microbatch(model_type, rows, seed, dtype) for seed, rows in enumerate(layout)]


def without_pixels(microbatches):
    return [{key: each.to("meta") if key == "pixel_values" else each for key, each in m.items()} for m in microbatches]
