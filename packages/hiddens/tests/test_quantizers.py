"""The quantisers against their definitions, and a codebook under accumulation, checkpointing and DDP."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from packages.hiddens.tests.samples import WIDTH, build, example_means, inputs, vq
from stageloom.core.testing import run_ranks
from stageloom.hiddens import get_hiddens_module

close = torch.testing.assert_close
COMMITMENT = {"cls_name": "commitment"}
LENGTHS = (5, 2, 4, 3, 5, 1, 4, 2)


def test_nearest_codes_moving_averages_and_gradients():
    module = build(vq(dead_code_threshold=0), COMMITMENT)
    book, seen = module.hidden_transforms[0].codebook, []
    for step in range(3):
        (hiddens, mask), codes = inputs(LENGTHS, seed=step), book.codes.clone()
        outputs = module(hiddens.requires_grad_(), mask)
        nearest = torch.cdist(hiddens, codes).argmin(-1)
        assert torch.equal(outputs["z_codes"], nearest.where(mask.T, -1))
        assert torch.equal(outputs["z"][mask.T], codes[nearest][mask.T])
        expected = 0.25 * example_means((hiddens - codes[nearest]).square().mean(-1), mask).mean()
        found = outputs["hiddens_loss"] + outputs["z"].sum(), expected + hiddens[mask.T].sum()
        close(outputs["hiddens_loss"], expected)
        close(*(torch.autograd.grad(each, hiddens) for each in found))
        assert torch.equal(book.codes, codes)
        module.step()
        seen += [(step, int(code), x) for code, x in zip(nearest[mask.T], hiddens.detach()[mask.T], strict=True)]
    for code in {code for _, code, _ in seen}:
        own = [(0.7**-step, x) for step, chosen, x in seen if chosen == code]
        close(book.codes[code], sum(w * x for w, x in own) / sum(w for w, _ in own), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("threshold", "used"), [(0, 2), (0.1, 12)])
def test_dead_codes_restart_where_the_data_is(threshold, used):
    module = build(vq(dead_code_threshold=threshold), COMMITMENT)
    for step in range(12):
        outputs = module(inputs([8] * 16, seed=step)[0] + 50)
        module.step()
    figures = {name: float(total / count) for name, (total, count) in module.diagnostics(outputs).items()}
    shares = outputs["z_codes"].unique(return_counts=True)[1] / 128
    assert len(shares) == used
    assert [figures[f"hiddens_q_{name}"] for name in ("codebook_use", "step_codebook_use")] == pytest.approx(
        [used / 12] * 2
    )
    assert figures["hiddens_q_perplexity"] == pytest.approx(float((-shares * shares.log()).sum().exp()))


def test_evaluation_and_an_overflow_leave_the_codebook_alone():
    module, (hiddens, mask) = build(vq(), COMMITMENT), inputs()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module.eval()(hiddens, mask)
    module.step()
    hiddens[0, 0, 0] = torch.inf
    module.train()(hiddens, mask)
    module.step()
    close(module.state_dict(), before, rtol=0, atol=0)


def train(parts, wrap=lambda module: module):
    """Four steps, with each step's examples divided into `parts`."""
    module = build(vq(latent_size=3), COMMITMENT)
    run, optimizer = wrap(module), torch.optim.SGD(module.parameters(), 0.1)
    for step in range(4):
        hiddens, mask = inputs(LENGTHS, seed=step)
        for part in parts:
            run(hiddens[:, part], mask[part], examples=sum(len(mask[each]) for each in parts))[
                "hiddens_loss"
            ].backward()
        optimizer.step()
        optimizer.zero_grad()
        module.step()
    return module.state_dict()


def test_accumulation_and_checkpointing_update_once_from_the_whole_step():
    def checkpointed(module):
        return lambda *given, **options: checkpoint(module, *given, use_reentrant=False, **options)

    parts = [slice(3), slice(3, 4), slice(4, 8)]
    close(train(parts), train([slice(8)]))
    close(train(parts, checkpointed), train(parts), rtol=0, atol=0)


def check_codes_that_were_drawn_apart():
    module = build(vq(latent_size=3), COMMITMENT)
    (codes,) = (buffer for name, buffer in module.named_buffers() if name.endswith("codes"))
    codes += dist.get_rank()
    module(*inputs([1]))
    module.step()
    both = [torch.empty_like(codes) for _ in range(2)]
    dist.all_gather(both, codes)
    assert torch.equal(*both)


def on_a_replica():
    check_codes_that_were_drawn_apart()
    start = 4 * dist.get_rank()
    return train([slice(start, start + 1), slice(start + 1, start + 4)], DistributedDataParallel)


def test_replicas_under_ddp_agree_with_each_other_and_with_one_process():
    first, second = run_ranks(on_a_replica, 2)
    close(first, second, rtol=0, atol=0)
    close(first, train([slice(8)]))


@pytest.mark.parametrize("levels", [[8, 5, 5, 5], [2, 3], [2000]], ids=str)
def test_fsq_has_exactly_its_levels(levels):
    options = {"cls_name": "fsq", "hidden_size": len(levels), "levels": levels}
    module = get_hiddens_module({"transform": {"q": options}})
    sweep = torch.linspace(-1, 1, 8001).atanh().clamp(-30, 30)[:, None, None].repeat(1, 1, len(levels)).requires_grad_()
    outputs = module(sweep)
    assert [len(outputs["z"][..., at].unique()) for at in range(len(levels))] == levels
    close(module.hidden_transforms[0].lookup(outputs["z_codes"]), outputs["z"])
    assert (outputs["z_codes"].min(), outputs["z_codes"].max() + 1) == (0, torch.tensor(levels).prod())
    assert (torch.autograd.grad(outputs["z"].sum(), sweep)[0][4000] > 0.4).all()


def test_the_search_is_in_fp32_under_autocast():
    module = get_hiddens_module({"transform": {"q": vq(codebook_size=256, hidden_size=WIDTH)}}).eval()
    hiddens = inputs([64] * 8)[0].float()
    with torch.autocast("cpu", torch.bfloat16):
        found = module(hiddens)["z_codes"]
    assert torch.equal(found, module(hiddens)["z_codes"])
