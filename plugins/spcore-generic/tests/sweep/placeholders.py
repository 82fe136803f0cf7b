"""The tokens that stand for an image, a video or a clip in the text, and how many of them each takes."""

import inspect

import torch

from sweep.steps import called_part

KOSMOS_PLACEHOLDER = 127  # it has no such token, but a mask of their places


def placeholder_id(model, modality):
    """None if the modality reaches the model in another way."""
    config = called_part(model).config
    if hasattr(config, "latent_query_num"):
        return KOSMOS_PLACEHOLDER
    if config.model_type == "instructblipvideo":
        modality = "video"  # its `pixel_values` are one
    return marker(config, f"{modality}_token_id", f"{modality}_token_index", f"{modality}_patch_id")


def marker(config, *names):
    """The first of these ids that the config or one of its sub-configs has."""
    vocabulary = getattr(config, "vocabulary_map", None)
    if vocabulary and "image_token_id" in names:
        return vocabulary["<image>"]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for name in names:
            if isinstance(value := getattr(part, name, None), int):
                return value
    return None


@torch.no_grad()
def token_count(model, modality, inputs):
    """How many tokens the model makes of the media in `inputs`."""
    model = called_part(model)
    if count := _COUNTS.get((model.config.model_type, modality)):
        return count(model, inputs)
    output = _features(model, modality, inputs)
    features = output.last_hidden_state if getattr(output, "pooler_output", None) is None else output.pooler_output
    if not torch.is_tensor(features):
        return sum(part.shape[:-1].numel() for part in features)
    mask = getattr(output, "attention_mask", None)
    if mask is not None and mask.shape == features.shape[:-1]:
        return int(mask.sum())
    return features.shape[:-1].numel()


def _features(model, modality, inputs):
    name = f"get_{modality}_features"
    if modality == "image" and not any(hasattr(module, name) for module in model.modules()):
        name = "get_video_features"  # its `pixel_values` are a video
    owner = next(module for module in (model.base_model, *model.modules()) if hasattr(module, name))
    method = getattr(owner, name)
    signal, *others = inputs
    taken = inspect.signature(method).parameters
    arguments = {name: inputs[name] for name in others if name in taken}
    if "qformer_input_ids" in taken:
        arguments["qformer_input_ids"] = torch.ones(1, 1, dtype=torch.long)
    return method(inputs[signal], **arguments, return_dict=True)


def _after_pooling(model, inputs):
    _, lengths = model.base_model.audio_tower._get_feat_extract_output_lengths(list(inputs.values())[1].sum(-1))
    return int(lengths.sum())


def _of_crops(model, inputs):
    """The tiles with a newline after each row of 2 tokens a tile, a separator, and the thumbnail likewise."""
    rows, columns = (inputs["image_sizes"][0] // model.config.vision_config.crop_size).tolist()
    return 2 * rows * (2 * columns + 1) + 1 + 2 * 3


def _of_cameras(model, inputs):
    return 16 * int(inputs["pixel_attention_mask"].sum())


# Where the model has no `get_..._features`, or changes their number afterwards.
_COUNTS = {
    ("granite4_vision", "image"): lambda model, inputs: len(
        _features(model, "image", inputs).deepstack_features[0][1][0]
    ),
    ("idefics", "image"): lambda model, inputs: 1,
    ("kosmos-2.5", "image"): lambda model, inputs: model.config.latent_query_num,
    ("mllama", "image"): lambda model, inputs: 1,
    ("musicflamingo", "audio"): _after_pooling,
    ("phi4_multimodal", "audio"): lambda model, inputs: int(inputs["audio_embed_sizes"].sum()),
    ("phi4_multimodal", "image"): _of_crops,
    ("pi0", "image"): _of_cameras,
    ("pi05", "image"): _of_cameras,
    ("qwen2_audio", "audio"): _after_pooling,
}
