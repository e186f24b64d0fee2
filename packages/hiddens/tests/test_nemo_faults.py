"""Tests for each fault of NeMo 1.23's hiddens module, by number. docs/hiddens.md lists those that change results.

1. The `vae` loss is minus the KL.
2. `min_kl_value` is ignored.
3. `tokens_loss_weight` and `loss_prefix` are not read from the config.
4. The hidden loss is a sum over the microbatch, so its weight grows with that.
5. Dicts and `transform: null` fail, references stay unresolved, and misspelt keys are ignored.
6. Without losses, `hiddens_loss` is a Python float.
7. NaN in the padding spoils the loss, a [batch, 1] mask broadcasts, and diagnostics include padding.
8. Probabilities are in the activations' dtype, and overflow fp16.
9. Evaluation samples.
10. `hidden_aggregation_method: mean` averages only the prior's term.
11. The latent must be as wide as the hidden state.
12. Output names are fixed.
13. A bad `enc_output_name`, or a transform that reads `enc_output`, fails only in the first step.
14. There is no `forward`, and a Megatron config is needed.
15. Generation fails, and registration takes only a path.
"""

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from torch.distributions import Normal, kl_divergence

from packages.hiddens.tests.samples import WIDTH, build, config, everything, example_means, gaussian, inputs
from stageloom.core import UsageError
from stageloom.hiddens import (
    BaseHiddenTransform,
    GaussianHiddenTransform,
    HiddensModule,
    VAEHiddenLoss,
    get_hiddens_module,
    register_hidden_loss,
)

close = torch.testing.assert_close


def posterior(outputs, z="z"):
    return Normal(outputs[f"{z}_mean"].double(), (outputs[f"{z}_logvar"].double() / 2).exp())


def true_kl(outputs):
    return kl_divergence(posterior(outputs), Normal(0.0, 1.0)).sum(-1)


@pytest.mark.parametrize("closed_form", [False, True])
def test_1_optimising_the_kl_alone_takes_it_towards_zero(closed_form):
    module, (hiddens, mask) = build(loss={"cls_name": "vae", "closed_form": closed_form}), inputs([8] * 32)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.03)
    before = true_kl(module(hiddens, mask)).mean()
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
        module(hiddens, mask)["hiddens_loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert before > 3
    assert true_kl(module(hiddens, mask)).mean() < (1e-4 if closed_form else 0.02)


def test_2_min_kl_value_is_a_floor_without_a_gradient():
    hiddens, mask = inputs()
    hiddens.requires_grad_()
    outputs = build(loss={"cls_name": "vae", "closed_form": True, "min_kl_value": 3.0})(hiddens, mask)
    kl = true_kl(outputs)
    close(outputs["hiddens_term_loss"], example_means(kl.clamp(min=3), mask))
    close(outputs["hiddens_term_kl_div"], kl.T * mask)
    outputs["hiddens_loss"].backward()
    assert 0 < (kl > 3)[mask.T].sum() < mask.sum()
    assert torch.equal(hiddens.grad.any(-1), (kl > 3) & mask.T)


def test_3_the_token_weight_and_the_prefix_are_read():
    outputs = build(tokens_loss_weight=0.25, loss_prefix="latent/")(*inputs())
    assert outputs["tokens_loss_weight"] == 0.25
    close(outputs["latent/loss"], outputs["latent/term_loss"].mean())


def test_4_a_weight_means_the_same_at_any_batch_size():
    (hiddens, mask), loss = inputs([4]), {"cls_name": "vae", "closed_form": True}
    one, eight = (hiddens, mask), (hiddens.repeat(1, 8, 1), mask.repeat(8, 1))
    single = build(loss=loss)(*one)["hiddens_loss"]
    close(build(loss=loss)(*eight)["hiddens_loss"], single)
    close(build(loss=loss, reduction="sum")(*eight)["hiddens_loss"], 8 * single)


def test_5_dicts_nulls_references_and_misspellings():
    text = """
    model:
      width: 8
      hiddens:
        enc_output_name: z
        transform: [{q: {cls_name: cond_gaussian, hidden_size: '${model.width}'}}]
        loss: {kl: {cls_name: vae, loss_weight: 1e-2}}
    """
    plain = yaml.safe_load(text.replace("${model.width}", "${tokens_loss_weight}"))["model"]["hiddens"]
    for cfg in (OmegaConf.create(text).model.hiddens, {**plain, "tokens_loss_weight": 8}):
        module = get_hiddens_module(cfg)
        assert (module.hidden_transforms[0].hidden_size, module.hidden_loss_transforms[0].loss_weight) == (8, 0.01)
    assert not get_hiddens_module({"transform": None, "loss": None}).hidden_transforms
    with pytest.raises(UsageError, match=r"no key transforms. Did you mean transform"):
        get_hiddens_module({"transforms": {}})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_6_without_losses_the_total_is_a_tensor(dtype):
    outputs = get_hiddens_module({})(inputs()[0].to(dtype))
    assert outputs["hiddens_loss"].mean() == 0
    assert outputs["hiddens_loss"].dtype == outputs["tokens_loss_weight"].dtype == torch.float32


@pytest.mark.parametrize("perceiver", [False, True])
@pytest.mark.parametrize("filler", [torch.nan, torch.inf, 1e300])
def test_7_padding_affects_nothing(filler, perceiver):
    def results(padding):
        torch.manual_seed(0)
        module, (hiddens, mask) = get_hiddens_module(everything(perceiver=perceiver)).double(), inputs((5, 0, 2, 4))
        mask[0, 1] = False
        hiddens = hiddens.masked_fill(~mask.T[..., None], padding).requires_grad_()
        outputs = module(hiddens, mask, {"class_labels": torch.tensor([0, 1, 2, 1])})
        (outputs["hiddens_loss"] + outputs["enc_output"].sum()).backward()
        module.step()
        gradients = [hiddens.grad, *(parameter.grad for parameter in module.parameters())]
        del outputs["hiddens"]  # without a Perceiver, the input itself
        return outputs, module.diagnostics(outputs), gradients, module.state_dict()

    close(results(filler), results(0.5), rtol=0, atol=0)


def test_7_latents_that_are_given_may_hold_nan_too():
    module, (hiddens, mask) = build(), inputs()
    clean = module(hiddens, mask)
    given = {name: clean[name].detach().clone() for name in ("z", "z_mean", "z_logvar", "z_log_prob")}
    for tensor in given.values():
        tensor[~mask.T] = torch.nan
        tensor.requires_grad_()
    moments = {name: given[name] for name in ("z", "z_mean", "z_logvar")}
    for outputs in (module(moments, mask), module.apply_loss_transforms({**given, "hiddens_mask": mask})):
        close(outputs["hiddens_loss"], clean["hiddens_loss"])
        outputs["hiddens_loss"].backward()
    assert all(not tensor.grad[~mask.T].any() for tensor in given.values())


def test_7_a_mask_that_would_broadcast_is_refused_and_diagnostics_leave_padding_out():
    module, (hiddens, mask) = build(), inputs()
    with pytest.raises(UsageError, match=r"hiddens is \[5, 3, 8\] and hiddens_mask is \[3, 1\]"):
        module(hiddens, mask[:, :1])
    outputs = module(hiddens, mask)
    assert not outputs["hiddens_term_kl_div"][~mask].any()
    total, count = module.diagnostics(outputs)["hiddens_term_kl_div"]
    close(total / count, outputs["hiddens_loss"])


def test_7_padding_that_overflows_under_autocast_reaches_no_gradient():
    module, (hiddens, mask) = build().float(), inputs()
    with torch.autocast("cpu", torch.float16):
        loss = module(hiddens.float().masked_fill(~mask.T[..., None], -1e9), mask)["hiddens_loss"]
    assert all(each.isfinite().all() for each in torch.autograd.grad(loss, list(module.parameters())))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_8_probabilities_are_computed_in_fp32(dtype, autocast):
    cfg = config(gaussian(latent_size=512))
    module = get_hiddens_module({**cfg, "loss": {"mim": {"cls_name": "a_mim"}, "kl": {"cls_name": "vae"}}})
    module.hidden_transforms[0].hiddens_to_mean_logvar.bias.data[512] = 12
    hiddens, mask = inputs([128, 128])
    with torch.autocast("cpu", dtype, enabled=autocast):
        outputs = module(hiddens.float(), mask) if autocast else module.to(dtype)(hiddens.to(dtype), mask)
    z = outputs["z"].double()
    log_q, log_p = posterior(outputs).log_prob(z).sum(-1), Normal(0.0, 1.0).log_prob(z).sum(-1)
    close(outputs["hiddens_kl_kl_div"], (log_q - log_p).T.float(), rtol=1e-5, atol=1e-2)
    close(outputs["hiddens_mim_loss"], (-(log_q + log_p) / 2).mean(0).float(), rtol=1e-5, atol=0)
    assert outputs["enc_output"].dtype is (torch.float32 if autocast else dtype)


@pytest.mark.parametrize("batch_first", [False, True])
def test_9_evaluation_gives_the_mean_and_the_expected_losses(batch_first):
    hiddens, mask = inputs()
    given = hiddens.transpose(0, 1) if batch_first else hiddens
    state = torch.get_rng_state()
    outputs, mim = (build(loss={"cls_name": n}, batch_first=batch_first).eval() for n in ("vae", "a_mim"))
    torch.set_rng_state(state)
    outputs, mim = outputs(given, mask), mim(given, mask)
    assert torch.equal(outputs["enc_output"], outputs["z_mean"])
    assert torch.equal(torch.get_rng_state(), state)
    kl, entropy = (v.T if batch_first else v for v in (true_kl(outputs), posterior(outputs).entropy().sum(-1)))
    close(outputs["hiddens_term_loss"], example_means(kl, mask))
    close(mim["hiddens_term_loss"], example_means(entropy + kl / 2, mask))


def test_10_mean_aggregation_averages_both_terms():
    summed, averaged = (
        build(loss={"cls_name": "a_mim", "hidden_aggregation_method": method})(*inputs()) for method in ("sum", "mean")
    )
    close(averaged["hiddens_loss"] * WIDTH, summed["hiddens_loss"])


@pytest.mark.parametrize(("options", "size"), [({"ffn_hidden_size": 2}, 1), ({"latent_size": 3}, 3), ({}, WIDTH)])
def test_11_the_latent_may_have_any_size(options, size):
    outputs = build(gaussian(**options))(*inputs())
    assert outputs["z"].shape == (5, 3, size)
    close(outputs["z_log_prob"], posterior(outputs).log_prob(outputs["z"]).sum(-1))


def test_12_two_gaussians_side_by_side():
    transforms = {"a": gaussian(latent_size=2), "b": gaussian(latent_size=3, output_name="s")}
    losses = {"z": {"cls_name": "vae"}, "s": {"cls_name": "vae", "input_name": "s"}}
    hiddens, mask = inputs()
    outputs = get_hiddens_module({"transform": transforms, "loss": losses}).double()(hiddens, mask)
    for z in "zs":
        kl = (posterior(outputs, z).log_prob(outputs[z]) - Normal(0.0, 1.0).log_prob(outputs[z])).sum(-1)
        close(outputs[f"hiddens_{z}_loss"], example_means(kl, mask))


def test_13_bad_wiring_is_refused_at_construction():
    class Early(BaseHiddenTransform):
        input_names = ("enc_output",)

    with pytest.raises(UsageError, match=r"enc_output_name reads z_man, .* Did you mean z_mean"):
        build(enc_output_name="z_man")
    with pytest.raises(UsageError, match=r"the transform early reads enc_output, .* only set after the last"):
        HiddensModule([Early("early")])


def test_14_there_is_a_forward_that_needs_no_megatron():
    module = HiddensModule([GaussianHiddenTransform(WIDTH)], [VAEHiddenLoss()], "z").double()
    hiddens, mask = inputs()
    torch.manual_seed(0)
    outputs = module.apply_hidden_transforms({"hiddens": hiddens, "hiddens_mask": mask})
    torch.manual_seed(0)
    close(module(hiddens, mask), outputs | module.apply_loss_transforms(outputs))


def test_15_a_class_can_be_registered_and_the_output_is_a_tensor_to_decode():
    register_hidden_loss("mine", VAEHiddenLoss)
    module = build(loss={"cls_name": "mine"})
    assert module(*inputs())["enc_output"].transpose(0, 1).shape == (3, 5, WIDTH)
    hints = HiddensModule.__init__.__annotations__
    assert "Transform" in hints["hidden_transforms"]
    assert "Loss" in hints["hidden_loss_transforms"]
