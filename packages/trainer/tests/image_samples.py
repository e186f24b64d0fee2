"""Tiny image-text models with their processors' files, as the hub has them, and records that show them drawings."""

import json
import random
import re

import tokenizers
import torch
import transformers
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode

from examples.drawings import COLOURS, SHAPES, drawing

FAMILIES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "mistral3", "idefics3")
SPECIALS = ["<pad>", "<s>", "</s>", "<image>", "<start>", "<stop>", "<break>", "<video>", "<fake_token_around_image>"]
SPECIALS += ["<global-img>", "<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
IDS = {token: 257 + at for at, token in enumerate(SPECIALS)}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:\n{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{{ 'a:\n' if add_generation_prompt }}"
)


def _families(width, layers):
    """For each: its config, what its template writes for an image, and its processor's and image processor's files."""
    text = {"vocab_size": 288, "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    text |= {"bos_token_id": IDS["<s>"], "eos_token_id": IDS["</s>"], "pad_token_id": IDS["<pad>"]}
    head, image = {"head_dim": width // 2}, {"image_token_id": IDS["<image>"]}
    tower = {"hidden_size": width, "intermediate_size": 2 * width, "patch_size": 4}
    vit = tower | {"num_hidden_layers": layers, "num_attention_heads": 2, "image_size": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [width // 8, width // 16, width // 16]}
    qwen = image | {"video_token_id": IDS["<video>"], "vision_start_token_id": IDS["<start>"]}
    qwen |= {"vision_end_token_id": IDS["<stop>"]}
    qwen_tower = tower | {"depth": layers, "num_heads": 2, "out_hidden_size": width}
    qwen_images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64}
    qwen_images |= {"max_pixels": 1024}
    families = {
        "llava": (
            {"image_token_index": IDS["<image>"], "text_config": text | {"model_type": "llama"}}
            | {"vision_config": vit | {"model_type": "clip_vision_model", "num_hidden_layers": layers + 1}},
            "<image>\n",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
            {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16},
        ),
        "qwen2_5_vl": (
            qwen
            | {"text_config": text | {"rope_parameters": rope}}
            | {"vision_config": qwen_tower | {"window_size": 16, "fullatt_block_indexes": [layers - 1]}},
            "<start><image><stop>",
            {},
            qwen_images,
        ),
        "qwen3_vl": (
            qwen
            | {"text_config": text | head | {"rope_parameters": rope}}
            | {"vision_config": qwen_tower | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}},
            "<start><image><stop>",
            {},
            qwen_images,
        ),
        "gemma3": (
            {"image_token_index": IDS["<image>"], "boi_token_index": IDS["<start>"], "eoi_token_index": IDS["<stop>"]}
            | {"mm_tokens_per_image": 4, "vision_config": vit | {"vision_use_head": False}}
            | {"text_config": text | head | {"sliding_window": 12, "sliding_window_pattern": 2}},
            "<start>",
            {"image_seq_length": 4},
            {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        ),
        "mistral3": (
            {"image_token_index": IDS["<image>"], "text_config": text | head | {"model_type": "mistral"}}
            | {"vision_config": vit | head | {"model_type": "pixtral", "image_size": 32}},
            "<image>",
            {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>", "image_break_token": "<break>"}
            | {"image_end_token": "<stop>"},
            {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
        ),
        "idefics3": (
            image | {"text_config": text | {"model_type": "llama"}, "vision_config": vit, "pad_token_id": IDS["<pad>"]},
            "<image>",
            {"image_seq_len": 4},
            {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
            | {"max_image_size": {"longest_edge": 16}},
        ),
    }
    (dense, *files), (whole, placeholder, processor, images) = families["qwen3_vl"], families["llava"]
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    tiles = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    tiled = images | tiles | {"image_processor_type": "LlavaNextImageProcessor"}
    return families | {
        "qwen3_vl_moe": (dense | {"text_config": dense["text_config"] | experts}, *files),
        "llava_next": (whole | tiles, placeholder, processor, tiled),
    }


def save_model(folder, family, *, width=16, layers=2, weights=True):
    settings, placeholder, processor, image_processor = _families(width, layers)[family]
    config = transformers.AutoConfig.for_model(family, **settings)
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():  # Large enough that a wrong position or mask shows.
            weight.data.add_(torch.randn_like(weight), alpha=0.2)
        model.save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
        saved["text_config"]["dtype"] = "bfloat16"  # Published configs name a dtype for some parts and not for others.
        (folder / "config.json").write_text(json.dumps(saved))
    # Its one merge joins the line ends that Gemma's processor adds to those of the text.
    names = bytes_to_unicode()
    vocabulary = {name: byte for byte, name in names.items()} | {names[10] * 2: 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(names[10], names[10])]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    if family == "llava":  # Its template leaves the BOS to the tokenizer.
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", IDS["<s>"])])
    named = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<start>", "eoi_token": "<stop>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", extra_special_tokens=named
    ).save_pretrained(folder)
    template = {"chat_template": _TEMPLATE.replace("IMAGE", placeholder)}
    files = {"chat_template": template, "processor_config": processor, "preprocessor_config": image_processor}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_records(folder, count=12, *, pairs=False):
    """In LLaMA-Factory's form, with no image, one and two in turn, of many sizes."""
    rng, lines = random.Random(0), []
    for index in range(count):
        drawn = [(rng.choice(COLOURS), rng.choice(SHAPES)) for _ in range(index % 3)]
        names = [f"{index}-{at}.png" for at in range(len(drawn))]
        for name, each in zip(names, drawn, strict=True):
            drawing(*each, (rng.choice((9, 20, 44)), rng.choice((12, 30))), rng).save(folder / name)
        question = {"role": "user", "content": "?" * (index % 4 + 1) + "and".join(["<image>"] * len(drawn))}
        answer = {"role": "assistant", "content": " ".join(colour for colour, _ in drawn) or f"no {index}"}
        record = {"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": "x" * (index + 1)}]}
        lines.append(json.dumps((record if pairs else {"messages": [question, answer]}) | {"images": names}))
    (path := folder / f"{'pairs' if pairs else 'chats'}.jsonl").write_text("\n".join(lines))
    return path


@torch.no_grad()
def loss_of(model, processor, path, lines=slice(None)):
    """transformers' own, on the answers of `write_records`' conversations, one at a time."""
    total = count = 0
    for record in map(json.loads, path.read_text().splitlines()[lines]):
        question, answer = (each["content"] for each in record["messages"])
        pieces = filter(None, re.split("(<image>)", question))
        parts = [{"type": "image"} if each == "<image>" else {"type": "text", "text": each} for each in pieces]
        asked = [{"role": "user", "content": parts}]
        answered = [*asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        images = [[Image.open(path.parent / name) for name in record["images"]]] if record["images"] else None
        texts = (
            processor.apply_chat_template(asked, add_generation_prompt=True),
            processor.apply_chat_template(answered),
        )
        prompt, whole = (
            processor(text=[text.rstrip("\n") if text is texts[1] else text], images=images, return_tensors="pt")
            for text in texts
        )
        whole.pop("attention_mask")
        start = prompt["input_ids"].shape[1]
        logits, labels = model(**whole).logits[0, start - 1 : -1].float(), whole["input_ids"][0, start:]
        total, count = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), count + len(labels)
    return float(total / count)
