"""A tiny config of any transformers model type, with every kind of layer that it has and no multiplier left at 1."""

import copy
import dataclasses

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

LAYERS = 4
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "num_blocks")
DEPTHS += ("num_decoder_layers", "num_encoder_layers", "depth")
# Each value, and the names under which configs hold it. A config that leaves one at None derives it, or does without.
SIZES = {
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size ngram_vocab_size_base "
    "encoder_hash_byte_group_vocab shape_vocab_size pronunciation_vocab_size max_position_embeddings n_positions "
    "n_ctx max_seq_len max_target_positions context_length original_max_position_embeddings mamba_d_ssm",
    96: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner "
    "dim_ff d_ff dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size backbone_hidden_size ple_embed_dim "
    "out_hidden_size hidden_size_global",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "global_head_dim dim_model_base",
    16: "head_dim v_head_dim swa_head_dim dim_head d_head d_kv kv_channels attention_head_size linear_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim indexer_head_dim "
    "router_hidden_size shape_embed_dim pronunciation_embed_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size time_step_rank mamba_dt_rank hidden_size_per_layer_input laurel_rank "
    "adapter_rank hc_lowrank loop_gate_rank index_topk sliding_window sliding_window_size window_size "
    "attention_chunk_size attention_window_size local_attention floor_scale",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "indexer_n_heads index_num_heads prompt_length",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k moe_top_k n_group num_expert_group o_groups n_groups zero_expert_num num_kv_shared_layers "
    "attn_layer_period max_window_layers no_rope_layer_interval",
    1: "topk_group first_k_dense_replace num_dense_layers attn_layer_offset",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
# Images of 8 by 8 patches, where they have one size.
IMAGES = {"patch_size": 4, "image_size": 32, "num_position_embeddings": 16, "mm_tokens_per_image": 4}
IMAGES |= {"fullatt_block_indexes": [1, 3], "deepstack_visual_indexes": [0, 2]}
IMAGES |= {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
IMAGES |= {"image_token_id": 119, "image_token_index": 119, "video_token_id": 118, "video_token_index": 118}
MULTIPLIERS = ("multiplier", "scaling_factor", "route_scale", "logits_scaling", "logit_scale")
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# What the rules above do not reach.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mlp_multipliers": [0.8, 1.3], "ssm_multipliers": [0.7, 0.8, 0.9, 1.2, 1.3], "head_dim": 16},
    "gemma3n_text": {**SHARED_KEYS, "intermediate_size": [96] * LAYERS},
    "gemma4_text": {**SHARED_KEYS, "num_kv_shared_layers": 2, "global_head_dim": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3], "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 3], "no_rope_layers": [1, 0, 1, 0], "layer_types": None},
    "mamba2": {"num_heads": 8},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64, "num_experts_per_tok": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": None, "kv_source_layers": None, "mlp_only_layers": None},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


# And what they do not reach in image-text models.
AXES = {"rope_type": "default", "rope_theta": 1e4}
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
SPECIAL |= {
    "aria": {"projector_patch_to_query_dict": {64: 4}},
    "ernie4_5_vl_moe_text": {"rope_parameters": AXES | {"mrope_section": [3, 3, 2]}, "moe_intermediate_size": [32, 32]},
    "gemma4": {"vision_config": TOWER | {"num_key_value_heads": 4, "head_dim": 16, "patch_size": 4}},
    "gemma4_unified": {"vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64}},
    "glm5_next_text": {"index_kpool": 2},
    "granite_docling_vision": {"scale_factor": 2},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": AXES | {"mrope_section": [2, 2, 2, 2]}},
    "hunyuan_vl_vision": {"text_hidden_size": 64, "max_image_size": 64},
    "hy_v4_vl_text": {"rope_parameters": AXES | {"mrope_section": [2, 1, 1]}},
    "inkling2_vision": {"text_hidden_size": 64, "projection_hidden_dim": 64},
    "inkling2_loop_vision": {"text_hidden_size": 64, "projection_hidden_dim": 64},
    "janus_vision_model": {"projection_dim": 64, "num_image_tokens": 64},
    "janus_vqgan": {"base_channels": 32, "latent_channels": 8, "num_embeddings": 8, "image_token_embed_dim": 64},
    "kimi_k25": {"projection_hidden_size": 64},
    "llama4_vision_model": {"intermediate_size": 256}
    | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
    **{name: {"insert_layer_id": 1} for name in ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")},
    "muse_glimmer": {"out_hidden_size": 256, "projector_hidden_size": 64},
    "ovis2_5_vision": {"window_size": 16, "patch_size": 4, "max_position_embeddings": 64},
    "paddleocr_vl_text": {"rope_parameters": AXES | {"mrope_section": [2, 3, 3]}},
    "paligemma": {"projection_dim": 64},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 117},
    "qwen2_5_omni_vision_encoder": {"window_size": 16},
    "qwen2_5_vl_vision": {"window_size": 16},
    "qwen2_vl_vision": {"embed_dim": 64},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 117},
    "step3p5": {"sliding_window": 8},
    "vipllava": {"vision_feature_layer": [-2, 1]},
}


def tiny_config(model_type, **overrides):
    """`overrides` go to the language model's config, which in a multimodal model is not the outermost."""
    return shrink(CONFIG_MAPPING[model_type](), overrides)


def tiny_model(model_type, images=False, **overrides):
    """With random weights, none of which is left at a zero or a one that would hide a mistake."""
    config = tiny_config(model_type, **overrides)
    causal = not images and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    model = auto.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def shrink(config, overrides):
    values = vars(config)
    fields = {field.name for field in dataclasses.fields(config)}
    text = config.get_text_config(decoder=True) if config.sub_configs else config
    layers = getattr(config, "num_hidden_layers", None)
    changes = {}
    for name, value in values.items():
        if name not in fields:
            continue
        if isinstance(value, PreTrainedConfig):
            changes[name] = shrink(value, overrides if value is text else {})
        elif name in IMAGES and (name != "patch_size" or "vocab_size" not in fields):
            is_pair = isinstance(value, list | tuple) and type(IMAGES[name]) is int
            changes[name] = [IMAGES[name]] * len(value) if is_pair else IMAGES[name]
        elif name in DEPTHS:
            changes[name] = LAYERS
        elif name in SIZE_OF and type(value) is int and value > 0:
            changes[name] = SIZE_OF[name] if name.startswith("max_") or SIZE_OF[name] > 4 else min(value, SIZE_OF[name])
        elif isinstance(value, list | tuple) and len(value) == layers:
            changes[name] = each_kind(value)
        elif name.endswith(MULTIPLIERS) and value in (1, None) and name != "depthwise_multiplier":
            changes[name] = 0.6 + len(name) / 100
        elif name == "final_logit_softcapping":
            changes[name] = 2.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            changes[name] = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], 127 - len(changes) % 8)
    rope = values.get("rope_parameters") or {}
    if "rope_theta" in rope and "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ()):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        changes["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in changes else {})
    changes |= {name: size for name, size in EXPERTS.items() if name in fields and values.get(name) is None}
    changes |= copy.deepcopy(SPECIAL.get(config.model_type, {}))
    return type(config)(**changes | (overrides if text is config else {}))


def each_kind(per_layer):
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds * LAYERS)[:LAYERS]
