"""Batches whose texts begin alike."""

import numpy as np
import torch

import spcore


def draw_texts(rng):
    """One to three prompts. Each further text goes on from any place in an earlier one, as a turn of a rollout does."""
    texts = [rng.integers(3, 128, rng.integers(4, 12)).tolist() for _ in range(rng.integers(1, 4))]
    for _ in range(rng.integers(2, 6)):
        earlier = texts[rng.integers(len(texts))]
        texts.append(earlier[: rng.integers(3, len(earlier) + 1)] + rng.integers(3, 128, rng.integers(0, 7)).tolist())
    return [texts[index] for index in rng.permutation(len(texts))]


def prompt_with_answers(prompt, answers, seed=0):
    """The arguments are lengths. No two answers begin alike."""
    rng = np.random.default_rng(seed)
    start = rng.integers(3, 128, prompt).tolist()
    return [
        start + [3 + index, *rng.integers(3, 128, length).tolist()][:length] for index, length in enumerate(answers)
    ]


def distinct_prefixes(texts):
    return len({tuple(text[:stop]) for text in texts for stop in range(1, len(text) + 1)})


def in_rows(texts, padding, rng=None):
    """Padded on the "right", the "left" or "both" sides. Positions count the real tokens, and no pad is scored."""
    length = max(map(len, texts)) + 2 * (padding == "both")
    tokens = torch.zeros(len(texts), length, dtype=torch.long)
    for row, text in enumerate(texts):
        spare = length - len(text)
        start = rng.integers(spare + 1) if padding == "both" else spare * (padding == "left")
        tokens[row, start : start + len(text)] = torch.tensor(text)
    mask = (tokens > 0).long()
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    labels = tokens.masked_fill((mask == 0) | (positions == 0), -100)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return batch if padding == "right" else {**batch, "position_ids": positions}


def packed(texts):
    tokens = torch.tensor([[token for text in texts for token in text]])
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def saved_tokens(model):
    return sum(tower.saved_tokens for tower in spcore.explain(model).towers)
