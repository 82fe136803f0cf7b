"""A head or an MLP that changes between the passes: stock never notices, so spcore's own checkpoints must not."""

import copy

from peft import LoraConfig, get_peft_model
from torch.func import functional_call

import spcore
from spcore.testing import example_batch, example_model, run_ranks


def with_other_weights(model, batch):
    weights = {name: (1.3 * weight).detach().requires_grad_() for name, weight in model.named_parameters()}
    return functional_call(model, weights, kwargs=batch).loss, list(weights.values())


def with_passing_hooks(model, batch):
    targets = (module for name, module in model.named_modules() if name.endswith(("lm_head", "up_proj")))
    hooks = [module.register_forward_hook(lambda module, args, output: 2 * output) for module in targets]
    loss = model(**batch).loss
    for hook in hooks:
        hook.remove()
    return loss, list(model.parameters())


def with_a_passing_adapter(model, batch):
    model.set_adapter("other")
    loss, weights = model(**batch).loss, [weight for weight in model.parameters() if weight.requires_grad]
    model.set_adapter("default")
    for weight in weights:
        weight.requires_grad_()
    return loss, weights


def with_two_adapters(model):
    config = LoraConfig(r=2, target_modules=["lm_head", "up_proj"], init_lora_weights=False)
    model = get_peft_model(model, config)
    model.add_adapter("other", config)
    return model


def test_the_backward_pass_sees_modules_as_they_were_called():
    plain = example_model("gemma2", tie_word_embeddings=False)  # its soft cap makes the head run again
    batch = {**example_batch(plain, 131), "use_cache": False}
    adapted = with_two_adapters(copy.deepcopy(plain))

    def gradients(program, model):
        loss, weights = program(model, batch)
        loss.backward()
        return [weight.grad for weight in weights]

    def rank():
        for program, stock in [
            (with_other_weights, plain),
            (with_passing_hooks, plain),
            (with_a_passing_adapter, adapted),
        ]:
            expected = gradients(program, copy.deepcopy(stock))
            for tile_mlp in (False, True):
                actual = gradients(program, spcore.parallelize(copy.deepcopy(stock), tile_mlp=tile_mlp))
                for mine, reference in zip(actual, expected, strict=True):
                    assert (mine - reference).norm() < 1e-4 * reference.norm(), (program.__name__, tile_mlp)

    run_ranks(rank, 2)


def test_a_hook_keeps_what_it_stores_on_the_head(tokens):
    model = spcore.parallelize(example_model("llama"))
    model.lm_head.rows = 0
    model.lm_head.register_forward_hook(lambda head, args, output: setattr(head, "rows", head.rows + len(output)))
    model(tokens(), labels=tokens()).loss.backward()  # the guard tries the hook once
    model.lm_head.rows = 0
    model(tokens(1, 40), labels=tokens(1, 40)).loss.backward()
    assert model.lm_head.rows == 40
