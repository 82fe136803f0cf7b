"""The arguments that only a few models take, beside their text and media."""

import torch

from sweep.placeholders import KOSMOS_PLACEHOLDER
from sweep.steps import parameters


def add_extras(model, batch, media):
    names = parameters(model)
    for name, make in _BY_ARGUMENT.items():
        if name in names:
            batch = {**batch, **make(model, batch)}
    if make := _BY_TYPE.get(model.config.model_type):
        batch = {**batch, **make(model, batch, media)}
    return batch


def _second_text(name, mask_name):
    def make(model, batch):
        mask = (torch.arange(13) < torch.tensor([[13], [5], [9]])).long()
        return {name: (torch.arange(39).view(3, 13) % 17 + 4) * mask, mask_name: mask}

    return make


def _boxes(model, batch):
    corners = torch.arange(batch["input_ids"].numel() * 2).view(3, -1, 2) * 37 % 90
    boxes = torch.cat([corners, corners + 9], dim=-1)
    return {"bbox": boxes / 100 if model.config.model_type in ("udop", "bros") else boxes}


def _actions(model, batch, media):
    config = model.config
    actions, noise = torch.randn(2, 3, config.chunk_size, config.max_action_dim)
    state = {"state": torch.randn(3, config.max_state_dim)} if "state" in parameters(model) else {}
    return {"actions": actions, "noise": noise, "timestep": torch.rand(3), **state}


def _after_the_image(model, batch):
    """Each token sees its row's image once that has been named."""
    return (batch["input_ids"] == model.config.image_token_id).cumsum(1)[..., None]


def _mllama(model, batch, media):
    return {"cross_attention_mask": _after_the_image(model, batch)[..., None] * batch["aspect_ratio_mask"][:, None]}


def _idefics(model, batch, media):
    seen = batch["attention_mask"].cumsum(1) > 2
    return {"image_attention_mask": seen[..., None].long().expand(-1, -1, batch["pixel_values"].shape[1])}


def _granite_speech(model, batch, media):
    """Its mask is of the projector's tokens, and not of the frames."""
    counts = torch.tensor(media[0].runs)
    return {"input_features_mask": torch.arange(int(counts.max())) < counts}


def _voxtral_realtime(model, batch, media):
    """Audio is added to the text, token for token."""
    frames = batch["input_ids"].shape[1] * model.config.audio_length_per_tok
    return {"input_features": torch.randn(3, model.config.audio_config.num_mel_bins, frames)}


def _codebooks(model, batch, media):
    """Each token is a word and the audio's codes."""
    codes = torch.randint(4, 24, (*batch["input_ids"].shape, model.config.num_codebooks))
    return {"input_ids": torch.cat([batch["input_ids"][..., None], codes], dim=-1)}


_BY_ARGUMENT = {
    "qformer_input_ids": _second_text("qformer_input_ids", "qformer_attention_mask"),
    "protein_input_ids": _second_text("protein_input_ids", "protein_attention_mask"),
    "bbox": _boxes,
    "image_embeds_position_mask": lambda model, batch: {
        "image_embeds_position_mask": (batch["input_ids"] == KOSMOS_PLACEHOLDER).long()
    },
}
_BY_TYPE = {
    "granite_speech": _granite_speech,
    "granite_speech_plus": _granite_speech,
    "idefics": _idefics,
    "kyutai_speech_to_text": _codebooks,
    "mllama": _mllama,
    "pi0": _actions,
    "pi05": _actions,
    "vit_mae": lambda model, batch, media: {"noise": torch.rand(3, 16)},  # or it draws the patches to hide
    "voxtral_realtime": _voxtral_realtime,
}
