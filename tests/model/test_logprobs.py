import copy

import pytest
import torch

import spcore
from spcore.testing import Step, assert_same_step, example_model, run_ranks


def stock_logprobs(model, targets, temperature=1.0, **batch):
    logprobs = (model(**batch, use_cache=False).logits[:, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(-1, targets[:, 1:, None].clamp_min(0)).squeeze(-1) * (targets[:, 1:] >= 0)


def step(model, values):
    model.zero_grad()
    (values.flatten() * torch.arange(values.numel()).cos()).sum().backward()
    return Step({"values": values.detach()}, {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize(("model_type", "ranks"), [("llama", 1), ("llama", 3), ("gemma2", 2)])
def test_values_and_gradients(tokens, model_type, ranks):
    stock = example_model(model_type)

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        packed = {"position_ids": torch.cat([torch.arange(5), torch.arange(12)])[None]}
        cases = [(tokens(2, 19), {}), (tokens(1, 2), {"return_dict": False}), (tokens(1, 17), packed)]
        for ids, more in [*cases, (tokens(3, 8), {"temperature": 0.6})]:
            for each in (model, stock):
                each.to(torch.float64 if ids.shape[1] == 2 else torch.float32)  # see `exact` on float64
            actual = spcore.token_logprobs(model, input_ids=ids, **more)
            expected = stock_logprobs(stock, ids, input_ids=ids, **{**more, "return_dict": True})
            assert_same_step(step(model, actual), step(stock, expected))

        ids = tokens(2, 11)
        labels = ids.masked_fill(torch.arange(11) < 4, -100)
        actual = spcore.token_logprobs(model, inputs_embeds=model.model.embed_tokens(ids), labels=labels)
        expected = stock_logprobs(stock, labels, inputs_embeds=stock.model.embed_tokens(ids))
        assert_same_step(step(model, actual), step(stock, expected))

        with torch.no_grad(), spcore.unsplit(model):
            torch.testing.assert_close(spcore.token_logprobs(model, input_ids=ids)[:, 3:], expected[:, 3:])

    run_ranks(rank, ranks)


def test_reduce_logits_beside_the_loss(tokens):
    def summary(logits, numbers):
        return torch.stack([logits.logsumexp(-1), logits.max(-1).values * numbers], -1)

    def rank():
        stock, ids = example_model("llama"), tokens(2, 15)
        output = stock(ids, labels=ids)
        expected = step(stock, summary(output.logits, torch.arange(30).view(2, 15)) + output.loss)
        model = spcore.parallelize(copy.deepcopy(stock))
        with spcore.reduce_logits(model, summary):
            output = model(ids, labels=ids)
        assert_same_step(step(model, output.logits + output.loss), expected)
        assert model(ids).logits.shape == (2, 15, 128)

    run_ranks(rank, 2)


def test_refusals(tokens):
    def rank():
        model, ids = example_model("llama"), tokens()
        with pytest.raises(spcore.SpcoreError, match="not parallel"):
            spcore.token_logprobs(model, input_ids=ids)
        with pytest.raises(spcore.SpcoreError, match="no LM head"):
            spcore.token_logprobs(spcore.parallelize(copy.deepcopy(model.model)), input_ids=ids)
        spcore.parallelize(model)
        embeds = model.model.embed_tokens(ids)
        for cause, batch in {
            "needs the tokens": {"inputs_embeds": embeds},
            "temperature": {"input_ids": ids, "temperature": 0},
            "logits_to_keep": {"input_ids": ids, "logits_to_keep": 3},
            "Pass integers": {"input_ids": ids[0]},
            "outside the head's vocabulary": {"inputs_embeds": embeds, "labels": ids + 100},
            "positions for": {"inputs_embeds": embeds, "labels": ids[:, :5]},
        }.items():
            with pytest.raises(spcore.SpcoreError, match=cause):
                spcore.token_logprobs(model, **batch)
        assert spcore.token_logprobs(model, input_ids=ids).shape == (1, 15)

    run_ranks(rank, 2, timeout=60)
