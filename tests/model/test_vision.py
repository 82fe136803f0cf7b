"""What every vision-language model must do, whichever plugin covers it."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.testing import Step, assert_same_step, example_batch, example_model, run_ranks, run_step

QUICK = ["llava"]
OTHERS = ["paligemma", "gemma3", "idefics2", "idefics3", "internvl", "qwen2_5_vl", "qwen3_vl"]
SIBLINGS = ["smolvlm", "qwen2_vl", "qwen3_vl_moe"]  # they take in images as idefics3, qwen2_5_vl and qwen3_vl do
every_model = pytest.mark.parametrize(
    "model_type",
    [
        *QUICK,
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS),
        *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.full]) for name in SIBLINGS),
    ],
)
IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


def example(model_type):
    model = example_model(model_type)
    return model, example_batch(model)


def vision_tower(model):
    return next(tower for tower in spcore.detect(model).towers if tower.kind == "vision")


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


@every_model
def test_text_only_padding_embeddings_and_a_frozen_tower(model_type, exact, tokens):
    stock, batch = example(model_type)
    text = tokens(2, 9) % 100
    mask = torch.ones_like(batch["input_ids"])
    mask[1, -3:] = 0
    padded = {**batch, "attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}
    embedded = {
        **without(batch, "input_ids"),
        "inputs_embeds": stock.get_input_embeddings()(batch["input_ids"]).detach(),
    }
    if model_type.startswith("qwen"):
        embedded["position_ids"] = mrope(stock, batch)
    frozen = copy.deepcopy(stock)
    vision_tower(frozen).module.requires_grad_(False)

    def rank():
        exact(stock, {"input_ids": text, "labels": text}, padded, embedded, strategies=["ring"])
        exact(frozen, batch, strategies=["ulysses"])

    run_ranks(rank, 2)


@every_model
def test_a_wrong_count_of_image_tokens_raises_on_every_rank(model_type):
    stock, batch = example(model_type)
    fewer, more = batch["input_ids"].clone(), batch["input_ids"].clone()
    fewer[1][fewer[1] == stock.config.image_token_id] = 5
    more[1, -1] = stock.config.image_token_id

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        for ids in (fewer, more):
            with pytest.raises(spcore.SpcoreError, match="features and image tokens do not match"):
                model(**{**batch, "input_ids": ids})
        assert_same_step(run_step(model, batch), run_step(stock, batch))

    run_ranks(rank, 2)


def mrope(model, batch):
    names = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw")
    return model.model.get_rope_index(**{name: batch[name] for name in names})[0]


@every_model
def test_packed_samples_equal_separate_rows(model_type):
    stock, batch = example(model_type)
    rows, length = batch["input_ids"].shape
    batch["labels"][:, 0] = -100
    expected = run_step(stock, batch)
    expected.outputs = {"loss": expected.outputs["loss"], "logits": expected.outputs["logits"].flatten(0, 1)[None]}
    by_row = [name for name, value in batch.items() if value.shape == (rows, length)]
    by_row += ["pixel_values", "pixel_attention_mask"] if "pixel_attention_mask" in batch else []
    packed = {**batch, **{name: batch[name].flatten(0, 1)[None] for name in by_row}}
    positions = torch.arange(length).repeat(1, rows)
    edges = torch.arange(rows + 1, dtype=torch.int32) * length
    markings = [{"position_ids": positions}]
    if model_type.startswith("qwen"):
        coordinates = mrope(stock, batch).flatten(1)[:, None]
        markings = [
            {"position_ids": torch.cat([positions[None], coordinates])},
            {"position_ids": coordinates, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges},
        ]

    def rank():
        for strategy in ("ulysses", "ring"):
            model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, keep_logits=True)
            for marking in markings:
                assert_same_step(run_step(model, {**packed, **marking}), expected)

    run_ranks(rank, 3)


@every_model
def test_precomputed_features(model_type):
    stock, batch = example(model_type)
    accepted = {"mm_encoder_outputs", "image_hidden_states"} & set(inspect.signature(stock.forward).parameters)
    if not accepted:
        pytest.skip("this version of the stock model takes no precomputed features")

    def step(model):
        image = model.model.get_image_features(**{name: batch[name] for name in IMAGE_INPUTS if name in batch})
        features = {"image": image}
        if "pixel_values_videos" in batch:
            features["video"] = model.model.get_video_features(batch["pixel_values_videos"], batch["video_grid_thw"])
        given = {"mm_encoder_outputs": features}
        if "mm_encoder_outputs" not in accepted:
            given = {"image_hidden_states": image.pooler_output}
        return run_step(
            model, {**without(batch, "pixel_values", "pixel_attention_mask", "pixel_values_videos"), **given}
        )

    expected = step(stock)
    assert expected.gradients[next(n for n, _ in stock.named_parameters() if ".layer" in n or ".blocks" in n)].any()
    run_ranks(lambda: assert_same_step(step(spcore.parallelize(stock)), expected), 2)


@every_model
def test_the_tower_and_a_token_wise_projector_take_each_token_once(model_type):
    stock, batch = example(model_type)
    projector = spcore.detect(stock).projectors[-1].name

    def counts(model):
        rows = []
        first = next(module for module in model.get_submodule(projector).modules() if list(module.parameters(False)))
        first.register_forward_hook(lambda module, args, output: rows.append(args[0].shape[:-1].numel()))
        patches = run_step(model, batch, backward=False).tokens[vision_tower(model).name]
        return torch.tensor([patches, sum(rows)])

    whole = counts(copy.deepcopy(stock))
    shares = torch.stack(run_ranks(lambda: counts(spcore.parallelize(stock)), 2))
    if model_type == "gemma3":  # its projector pools whole images, so every rank runs it
        assert (shares[:, 1] == whole[1]).all()
        shares, whole = shares[:, :1], whole[:1]
    assert shares.sum(0).tolist() == whole.tolist()
    assert (shares <= 0.56 * whole).all()


@pytest.mark.parametrize("model_type", ["clip_vision_model", "siglip_vision_model", "internvl_vision"])
def test_whole_images_cause_no_traffic_inside_the_tower(model_type):
    shallow, deep = (example_model(model_type, num_hidden_layers=layers) for layers in (1, 3))
    images = torch.randn(4, 3, 16, 16)

    def traffic(stock, count):
        model, batch = spcore.parallelize(copy.deepcopy(stock)), {"pixel_values": images[:count]}
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        plan = spcore.explain(model)
        assert max(plan.towers[0].tokens) - min(plan.towers[0].tokens) <= 1
        return plan.sent_bytes

    def rank():
        assert traffic(deep, 4) == traffic(shallow, 4)  # only the output is gathered
        assert traffic(deep, 1) > traffic(shallow, 1)

    run_ranks(rank, 2)


def one_image(model_type, start, *, side=2):
    """16 tokens, of which `side * side`, from `start` on, are an image."""
    tokens = torch.randint(3, 100, (1, 16), generator=torch.Generator().manual_seed(start))
    if model_type == "llava":
        model = example_model("llava", vision_config={"image_size": 4 * side})
        batch = {"pixel_values": torch.randn(1, 3, 4 * side, 4 * side)}
    else:
        model = example_model(model_type)
        grid = torch.tensor([[1, 2 * side, 2 * side]])
        batch = {"pixel_values": torch.randn(4 * side * side, 96), "image_grid_thw": grid}
    tokens[0, start : start + side * side] = model.config.image_token_id
    is_image = tokens == model.config.image_token_id
    if model_type != "llava":
        batch["mm_token_type_ids"] = is_image.long()
    return model, {**batch, "input_ids": tokens, "labels": tokens.masked_fill(is_image, -100)}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl"])
def test_an_image_on_a_shard_edge_and_a_rank_with_none(model_type, exact):
    (stock, across), (_, inside) = one_image(model_type, 6), one_image(model_type, 2)
    run_ranks(exact, 2, stock, across, inside)


@pytest.mark.slow
def test_an_image_with_fewer_tokens_than_ranks(exact):
    cases = [one_image(model_type, 3, side=1) for model_type in ("llava", "qwen2_5_vl", "qwen3_vl")]

    def rank():
        for stock, batch in cases:
            exact(stock, batch)
            model = spcore.parallelize(stock)
            model(**batch)
            tower = spcore.explain(model).towers[0]
            assert sum(tower.tokens) == (2 if stock.config.model_type == "llava" else 4)

    run_ranks(rank, 4)


def test_text_in_one_data_parallel_group_and_an_image_in_the_other(tokens):
    stock, pictured = one_image("qwen3_vl", 6)
    batches = [{"input_ids": tokens() % 100, "labels": tokens() % 100}, pictured]
    text, image = (run_step(stock, batch).gradients for batch in batches)
    mean = {name: (grad if text[name] is None else grad + text[name]) / 2 for name, grad in image.items()}

    def rank():
        group, _ = dist.new_subgroups(2)
        model = DistributedDataParallel(spcore.parallelize(stock, group), find_unused_parameters=True)
        model(**batches[dist.get_rank() // 2]).loss.backward()
        gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
        assert_same_step(Step({}, gradients), Step({}, mean))

    run_ranks(rank, 4)
