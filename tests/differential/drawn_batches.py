"""A case's tiny model, and its batch."""

from __future__ import annotations

from random import Random
from typing import Any

import torch
from drawn_cases import CONTRASTIVE, DECODERS, FIXED_SIZE_VLMS, GRID_VLMS, Case, Grid, Shape
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from spcore.testing import example_batch, example_model

Batch = dict[str, Any]
_PATCH_SIZE = 4
_IGNORED = -100


def make_model(case: Case) -> nn.Module:
    side = case.shape.side
    if side is None:
        return example_model(case.family, seed=case.seed)
    if case.family.startswith("siglip2"):
        config = {"num_patches": side**2}
    elif case.family.startswith("internvl"):
        config = {"image_size": [side * _PATCH_SIZE] * 2}
    else:
        config = {"image_size": side * _PATCH_SIZE}
    if case.family in CONTRASTIVE + FIXED_SIZE_VLMS:
        config = {"vision_config": config}
    if case.family == "internvl":
        config["image_seq_length"] = (side // 2) ** 2
    return example_model(case.family, seed=case.seed, **config)


def make_batch(case: Case, model: nn.Module) -> Batch:
    random, shape = case.random("batch"), case.shape
    torch.manual_seed(case.seed)
    if case.family in DECODERS:
        batch = _text(random, shape)
    elif case.family in GRID_VLMS:
        batch = _text_with_grids(random, shape, model.config)
    else:
        batch = example_batch(model, shape.length, seed=case.seed)
        if case.family not in FIXED_SIZE_VLMS:
            batch = {name: value[: shape.rows] if torch.is_tensor(value) else value for name, value in batch.items()}
        elif shape.padding:
            mask = batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            mask[-1, -random.randint(1, 3) :] = 0  # the examples' last row ends in text
            batch["labels"] = batch["labels"].masked_fill(mask == 0, _IGNORED)
    if not shape.labels:
        batch.pop("labels", None)
        batch.pop("return_loss", None)
    return {**batch, **case.keywords}


def unpacked(batch: Batch) -> Batch:
    """The stock call that a packed batch must equal: a row for each document, padded on the right."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]

    def as_rows(tensor: Tensor, filler: int) -> Tensor:
        return pad_sequence(list(tensor.flatten().tensor_split(starts)), batch_first=True, padding_value=filler)

    rows = {name: value for name, value in batch.items() if name != "position_ids"}
    rows["input_ids"] = as_rows(batch["input_ids"], 0)
    rows["attention_mask"] = as_rows(torch.ones_like(batch["input_ids"]), 0)
    if "labels" in batch:
        rows["labels"] = as_rows(batch["labels"], _IGNORED)
    return rows


def _tokens(*size: int) -> Tensor:
    return torch.randint(3, 60, size)  # the examples' special tokens are at both ends of their vocabularies


def _text(random: Random, shape: Shape) -> Batch:
    tokens = _tokens(shape.rows, shape.length)
    batch = {"input_ids": tokens}
    scored = torch.ones_like(tokens, dtype=torch.bool)
    if shape.packed:
        positions = batch["position_ids"] = torch.stack([_positions(random, shape.length) for _ in tokens])
        scored = positions > 0
    elif shape.padding:
        mask = batch["attention_mask"] = torch.stack([_mask(random, shape) for _ in tokens])
        scored = _predicted_from_real_tokens(mask)
    scored[:, 0] = False
    if random.random() < 0.4:  # a prompt, which leaves some ranks without a target
        targets = scored.flatten().nonzero().flatten()
        scored.view(-1)[targets[: random.randrange(max(len(targets), 1))]] = False
    return {**batch, "labels": tokens.masked_fill(~scored, _IGNORED)}


def _positions(random: Random, length: int) -> Tensor:
    """Of up to five documents. The first has two tokens or more, so that there is a target."""
    places = range(2, length)
    starts = sorted(random.sample(places, min(random.randint(1, 4), len(places))))
    return torch.cat([torch.arange(len(document)) for document in torch.arange(length).tensor_split(starts)])


def _mask(random: Random, shape: Shape) -> Tensor:
    real = random.randint(min(2, shape.length), shape.length)
    spare = shape.length - real
    start = {"left": spare, "right": 0, "both": random.randint(0, spare)}[shape.padding]
    mask = torch.zeros(shape.length, dtype=torch.long)
    mask[start : start + real] = 1
    return mask


def _predicted_from_real_tokens(mask: Tensor) -> Tensor:
    return mask.bool() & mask.roll(1, 1).bool()


def _text_with_grids(random: Random, shape: Shape, config: Any) -> Batch:
    """Each row has its images and videos, then `shape.length` tokens of text, then padding or more text."""
    rows = [
        torch.cat([_tokens(random.randint(0, 3)), *(_markup(grid, config) for grid in grids), _tokens(shape.length)])
        for grids in shape.grids
    ]
    width = max(map(len, rows)) + random.randint(0, 3)
    tokens = _tokens(len(rows), width)
    mask = torch.zeros_like(tokens)
    for number, row in enumerate(rows):
        start = width - len(row) if shape.padding == "left" else 0
        tokens[number, start : start + len(row)] = row
        mask[number, start : start + len(row)] = 1
    kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    batch = {"input_ids": tokens, "mm_token_type_ids": kinds, "labels": tokens.masked_fill(kinds > 0, _IGNORED)}
    if shape.padding:
        batch["attention_mask"] = mask
        batch["labels"][~_predicted_from_real_tokens(mask)] = _IGNORED

    vision = config.vision_config
    merge, features = vision.spatial_merge_size, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if grids := [grid for row in shape.grids for grid in row if _kind(grid) == kind]:
            patches = batch[f"{kind}_grid_thw"] = torch.tensor(grids) * torch.tensor([1, merge, merge])
            batch[name] = torch.randn(int(patches.prod(-1).sum()), features)
    return batch


def _kind(grid: Grid) -> str:
    return "video" if grid[0] > 1 else "image"


def _markup(grid: Grid, config: Any) -> Tensor:
    frames, height, width = grid
    spans = 1 if config.model_type in ("qwen2_vl", "qwen2_5_vl") else frames  # later models mark each frame
    placeholders = [getattr(config, f"{_kind(grid)}_token_id")] * (frames * height * width // spans)
    return torch.tensor([config.vision_start_token_id, *placeholders, config.vision_end_token_id] * spans)
