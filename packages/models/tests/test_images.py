"""Image-text models in a Pipeline, beside the untouched model in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

from packages.models.tests.comparing import loss_fn, own_step
from packages.models.tests.pictures import STEP, TYPES, microbatch, step_of, without_pixels
from packages.models.tests.test_split import assert_exact, through
from packages.models.tests.tiny import tiny_config, tiny_model
from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.models import split
from stageloom.precision import Policy, apply_policy
from stageloom.schedules import Pipeline

EXACT = {"rtol": 1e-11, "atol": 1e-13}


def built(model_type, frozen=()):
    model = tiny_model(model_type).double().train()
    model.set_experts_implementation("eager")  # The others take no float64.
    blocks = split(model, images=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(blocks[0].cut.outline.part_of(name) not in frozen)
    return model, blocks, copy.deepcopy(model)


def inputs(model_type, rows=STEP[1], dtype=torch.float32):
    return {key: each for key, each in microbatch(model_type, rows, dtype=dtype).items() if key != "labels"}


def gradients_of(reference, batches):
    reference.zero_grad()
    own_step(reference, batches)
    return {name: parameter.grad for name, parameter in reference.named_parameters()}


def check_step(pipe, batches, expected):
    """Only the first block's rank is given pixels. A gradient that the model lacks must be lacking here."""
    pipe.zero_grad()
    pipe.step(batches if 0 in pipe.local_blocks else without_pixels(batches), loss_fn)
    found = {name: parameter.grad for name, parameter in pipe.named_parameters()}
    found = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}
    torch.testing.assert_close(found, {name: expected[name] for name in found}, **EXACT)
    held = {name for names in pipe.gather(list(found)) for name in names}
    assert held >= {name for name, each in expected.items() if each is not None}


def on_three_ranks():
    """The plans put a message between every two blocks of the tower, and split and recompute them."""
    pair = dist.new_group([0, 1])
    # In fp32, the projector's norm sums by its gradient's strides, which differ after a product with a deferred W.
    Gemma3RMSNorm.forward = lambda self, hidden: self._norm(hidden) * (1 + self.weight)
    for model_type in TYPES:
        batches = step_of(model_type, torch.float64)[:3]
        model, blocks, reference = built(model_type)
        expected = gradients_of(reference, batches)
        if dist.get_rank() < 2:
            with Pipeline(blocks, "zb-v", group=pair, model=model, kernels={}) as pipe:
                check_step(pipe, batches, expected)
        with Pipeline(blocks, "interleaved", "full", split=[1] * 8 + [3], model=model, kernels={}) as pipe:
            check_step(pipe, batches, expected)


def test_six_families_have_the_models_gradients_on_two_and_three_ranks():
    run_ranks(on_three_ranks, 3, timeout=600)


def with_replicas():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
    batches = step_of("qwen3_vl", torch.float64)
    text, images = [batches[0], batches[3]], batches[1:2]
    for shard in ("none", "weights"):
        model, blocks, reference = built("qwen3_vl")
        with Pipeline(blocks, "zb-h1", "full", mesh=mesh, shard=shard, model=model, kernels={}) as pipe:
            check_step(pipe, [text[:1], images][dist.get_rank()], gradients_of(reference, text[:1] + images))
            check_step(pipe, [text[dist.get_rank()]], gradients_of(reference, text))


def with_a_frozen_tower_and_a_limit():
    model, blocks, reference = built("llava", ["tower"])
    batches, calls = step_of("llava", torch.float64), []
    options = {"loss_fn": loss_fn, "microbatches": 2, "model": model, "kernels": {}, "memory_limit": "1GiB"}
    with Pipeline(blocks, "1f1b", "full", samples=[batches[0], batches[2]], split=[5, 6], **options) as pipe:
        assert all(each.activation == each.weight_stash == 0 for each in pipe.costs.blocks[:5])
        assert pipe.costs.blocks[1].output == 65 * 64 * 8, "the sizes are those of the sample with an image"
        model.model.vision_tower.encoder.layers[0].register_forward_hook(lambda *_: calls.append(1))
        check_step(pipe, step := [batches[0], batches[2]], gradients_of(reference, step))
        assert len(calls) == (dist.get_rank() == 0), "a frozen layer is not recomputed"
        with pytest.raises(
            UsageError, match="9,216 values in pixel_values, and the plan was measured on at most 3,072"
        ):
            pipe.step(batches[:2], loss_fn)
        other = batches[2] | {"pixel_values": batches[2]["pixel_values"] + dist.get_rank()}
        assert pipe.step([other], loss_fn).loss == pipe.step([batches[2]], loss_fn).loss


def with_expert_ranks():
    """Only the projector is trained, and each rank's image meets the other's text."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "ep"))
    options = {"mesh": mesh, "experts": ["*.experts"], "kernels": {}}
    model, blocks, reference = built("qwen3_vl_moe", ["tower", "language"])
    batches = step_of("qwen3_vl_moe", torch.float64)[:4]
    tower = model.model.visual.blocks[1].mlp
    tower.experts = copy.deepcopy(model.model.language_model.layers[1].mlp.experts)
    with pytest.raises(UsageError, match=r"visual.blocks.1.mlp.experts is named in experts, and only a microbatch"):
        Pipeline(blocks, "1f1b", model=model, **options)
    del tower.experts
    with Pipeline(blocks, "zb-v", "full", model=model, **options) as pipe:
        check_step(pipe, batches[2 * dist.get_rank() :][:2], gradients_of(reference, batches))


def on_two_ranks():
    with_replicas()
    with_a_frozen_tower_and_a_limit()
    with_expert_ranks()


def test_replicas_without_images_a_frozen_tower_and_a_limit():
    run_ranks(on_two_ranks, 2, timeout=600)


def test_text_does_not_pass_through_the_tower_and_the_parts_are_told_apart():
    blocks = split(tiny_model("qwen3_vl"))
    assert through(blocks[:5], inputs("qwen3_vl", STEP[0])) == ()
    assert through(blocks[:2], inputs("qwen3_vl")).shape == (72, 64)
    names = ["visual.pos_embed", "visual.blocks.3", "visual.deepstack_merger_list.1.norm", "language_model.norm"]
    parts = [blocks[0].cut.outline.part_of(f"model.{name}.weight") for name in names]
    assert parts == ["tower", "tower", "projector", "language"]


def test_halves_autocast_and_a_gradient_for_the_pixels():
    model, batch = tiny_model("qwen3_vl").train(), inputs("qwen3_vl")
    blocks = split(model, halves=True)
    assert len(blocks) > 11
    batch["pixel_values"].requires_grad_()
    assert_exact(model, blocks, batch)
    with torch.autocast("cpu", cache_enabled=False):
        assert_exact(model, blocks, batch)


def test_an_fp32_tower_in_a_bf16_model():
    model, batch = tiny_model("qwen3_vl").train(), inputs("qwen3_vl")
    blocks = split(model)
    model.bfloat16().model.visual.float()
    assert through(blocks[:2], batch).dtype is torch.float32
    assert_exact(model, blocks, batch)
    model, batch = tiny_model("mistral3").train(), inputs("mistral3")
    blocks, policy = split(model), Policy(dtype="bf16", overrides={"*.vision_tower": "fp32"})
    whole = apply_policy(copy.deepcopy(model), policy)
    apply_policy(model, policy, blocks=blocks)
    assert through(blocks[:2], batch).dtype is torch.float32
    torch.testing.assert_close(through(blocks, batch), whole(**batch, use_cache=False).logits, rtol=0, atol=0)


def test_a_model_on_the_meta_device_gets_its_towers_values():
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(tiny_config("llava"))
    with Pipeline(split(model), "1f1b", model=model, kernels={}) as pipe:
        batches = step_of("llava")[:2]
        assert not any(each.is_meta for each in model.parameters())
        found = pipe.evaluate(batches, return_outputs=True).outputs[1]
    torch.testing.assert_close(found, model(**{k: v for k, v in batches[1].items() if k != "labels"}).logits)


def test_a_tower_that_cannot_be_cut_is_refused_and_text_still_runs():
    model = tiny_model("gemma3")
    tower = model.model.vision_tower
    tower.encoder.register_forward_hook(lambda _, __, output: None if output[0].sum() else output)
    with pytest.raises(UsageError, match=r"with images cannot be cut exactly: .* branches on an activation"):
        split(model, images=True)
    assert_exact(model.eval(), blocks := split(model))
    with pytest.raises(UsageError, match=r"cut for text alone.* branches on an activation"):
        through(blocks, inputs("gemma3"))


def test_a_tower_that_runs_once_for_each_image_is_refused():
    model = tiny_model("gemma3")

    class OneByOne(type(model.model.vision_tower)):
        def forward(self, pixel_values, **kwargs):
            outputs = [super(OneByOne, self).forward(each[None], **kwargs) for each in pixel_values]
            return type(outputs[0])(torch.cat([each.last_hidden_state for each in outputs]))

    model.model.vision_tower.__class__ = OneByOne
    with pytest.raises(UsageError, match=r"calls model.vision_tower.encoder.layers.0 more than once"):
        split(model, images=True)


def test_a_sample_stands_in_for_made_up_images_and_the_first_block_needs_pixels():
    model = tiny_model("idefics3").eval()
    blocks = split(model, sample=inputs("idefics3"))
    assert_exact(model, blocks, batch := inputs("idefics3", STEP[4]))
    with pytest.raises(UsageError, match="the first block needs its values"):
        through(blocks, without_pixels([batch])[0])


@pytest.mark.parametrize("side", [32, 216], ids=["a sample", "a large image"])
def test_a_tensor_that_a_towers_layers_pass_aside_is_found_from_one_microbatch(side):
    config, left = tiny_config("gemma3"), {}
    config.vision_config.image_size, config.vision_config.num_hidden_layers = side, 2
    model = AutoModelForImageTextToText.from_config(config)
    first, second = model.model.vision_tower.encoder.layers
    first.mlp.register_forward_hook(lambda _, __, output: left.update(hidden=output.detach()))
    second.mlp.register_forward_hook(lambda _, __, output: output + left["hidden"])
    with pytest.raises(UsageError, match="block 2 depends on more than its arguments"):
        split(model, images=True, sample=inputs("gemma3") if side == 32 else None)
