"""Made-up images and video, in each of the forms that transformers' processors give them.

A form is a function from some row numbers to the arguments of `forward` that hold those rows' media, with the pixels
first. The names that `forward` takes tell which forms may fit a model.
"""

import math
from functools import partial

import torch

from sweep.steps import parameters

# In patches. The second image is over half of all, so that two ranks cannot share the images out evenly.
_GRIDS = ((4, 4), (8, 10), (4, 6))
_VIDEO_GRIDS = ((2, 4, 4), (2, 4, 6), (2, 2, 4))
_TILES = ((1, 2), (2, 1), (1, 1))  # for models that cut an image into tiles of a fixed size
_CHANNELS, _FRAMES, _SIDE = 3, 2, 64


def image_forms(model):
    names, config = parameters(model), _vision_config(model)
    if "image_grid_thw" in names:
        return [partial(_grids, model, "image", shape) for shape in _patch_shapes(config)]
    for name, form in _FORMS.items():
        if name in names:
            return [partial(form, model)]
    if "pixel_values" not in names:
        return []
    if model.config.model_type in _BY_TYPE:
        return [partial(_BY_TYPE[model.config.model_type], model)]
    if hasattr(model.config, "image_grid_pinpoints"):
        return [partial(_any_resolution, model)]
    if "image_sizes" in names and (config.model_type == "pixtral" or not hasattr(config, "image_size")):
        return [partial(_padded, model)]
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", _FRAMES)
    forms = [partial(_fixed_size, model, "pixel_values", leading) for leading in [(), (1,), (frames,)]]
    if "pixel_attention_mask" in names:
        return [partial(_with_tile_mask, model), *forms]
    return forms[::-1] if "video" in model.config.model_type and "pixel_values_videos" not in names else forms


def video_forms(model):
    names, config = parameters(model), _vision_config(model)
    if "pixel_values_videos" not in names:
        return []
    if "video_grid_thw" in names:
        return [partial(_grids, model, "video", shape) for shape in _patch_shapes(config)]
    for name, form in _VIDEO_FORMS.items():
        if name in names:
            return [partial(form, model)]
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", _FRAMES)
    return [partial(_fixed_size, model, "pixel_values_videos", (frames,)), partial(_tubelets, model)]


def _vision_config(model):
    config = getattr(model, "thinker", model).config
    for name in ("vlm_config", "encoder", "vision_config", "vq_config", "backbone_config", "sam_config"):
        config = getattr(config, name, None) or config
    return config


def _side(value):
    return value[0] if isinstance(value, list | tuple) else value


def _patch(model):
    return _side(_vision_config(model).patch_size)


def _image_shape(model):
    config = _vision_config(model)
    size = getattr(config, "image_size", None) or getattr(config, "resolution", None) or _SIDE
    sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    return getattr(config, "num_channels", _CHANNELS), *sides


def _patch_shapes(config):
    side = _side(config.patch_size)
    frames = getattr(config, "temporal_patch_size", None) or getattr(config, "patch_temporal", 1)
    shapes = [(_CHANNELS * frames * side**2,), (_CHANNELS, side, side), (_CHANNELS * side**2,)]
    merged = side * getattr(config, "spatial_merge_size", 1)
    return [*dict.fromkeys(shapes), (merged, merged, _CHANNELS)]


def _fixed_size(model, name, leading, rows):
    inputs = {name: torch.randn(len(rows), *leading, *_image_shape(model))}
    if "high_res_pixel_values" in parameters(model):
        side = model.config.high_res_vision_config.image_size
        inputs["high_res_pixel_values"] = torch.randn(len(rows), _CHANNELS, side, side)
    return inputs


def _with_tile_mask(model, rows):
    """Two images a row, of which the last row lacks one. Idefics takes an image of zeros for padding."""
    pixels = torch.randn(len(rows), 2, *_image_shape(model))
    present = torch.tensor([[True, row != 2] for row in rows])
    pixels[~present] = 0
    if model.config.model_type.startswith(("idefics", "smolvlm", "modernvbert", "ultravbert")):
        present = present[..., None, None].expand(-1, -1, *pixels.shape[-2:]).clone()
    return {"pixel_values": pixels, "pixel_attention_mask": present}


def _grids(model, modality, patch_shape, rows):
    grids = torch.tensor([(1, *_GRIDS[row]) if modality == "image" else _VIDEO_GRIDS[row] for row in rows])
    pixels = "pixel_values" if modality == "image" else "pixel_values_videos"
    inputs = {pixels: torch.randn(int(grids.prod(-1).sum()), *patch_shape), f"{modality}_grid_thw": grids}
    if f"{modality}_merge_sizes" in parameters(model):
        inputs[f"{modality}_merge_sizes"] = torch.full((len(rows),), 2)
    if modality == "video" and "video_second_per_grid" in parameters(model):
        inputs["video_second_per_grid"] = torch.ones(len(rows))
    return inputs


def _flat_grids(model, rows):
    grids = torch.tensor([_GRIDS[row] for row in rows])
    pixels = torch.randn(int(grids.prod(-1).sum()), _CHANNELS * _patch(model) ** 2)
    return {"pixel_values": pixels, "image_grid_hw": grids}


def _tubelets(model, rows):
    channels, *sides = _image_shape(model)
    depth = model.config.video_temporal_patch_size
    return {"pixel_values_videos": torch.randn(len(rows), _FRAMES, depth * channels, *sides)}


def _strip(model, rows):
    """All patches side by side in one strip. They are merged twice, so each side is a multiple of 4."""
    grids, side = torch.tensor([((4, 4), (8, 12), (4, 8))[row] for row in rows], dtype=torch.int32), _patch(model)
    return {"pixel_values": torch.randn(1, _CHANNELS, side, side * int(grids.prod(-1).sum())), "target_sizes": grids}


def _strips(model, rows):
    side = _patch(model)
    frames = torch.randn(1, _CHANNELS, side, side * 4 * 8 * len(rows))
    return {"pixel_values_videos": frames, "target_sizes_videos": torch.tensor([[4, 8]] * len(rows), dtype=torch.int32)}


def _padded(model, rows):
    side = _side(getattr(_vision_config(model), "patch_size", 2))
    sizes = torch.tensor([_GRIDS[row] for row in rows]) * side
    return {"pixel_values": torch.randn(len(rows), _CHANNELS, *sizes.amax(0).tolist()), "image_sizes": sizes}


def _padded_patches(width, grids):
    """`[images, most patches, width]` patches, and their `(x, y)` positions, which are -1 at padding."""
    positions = torch.full((len(grids), max(map(math.prod, _GRIDS)), 2), -1)
    for image, (height, columns) in zip(positions, grids, strict=True):
        image[: height * columns] = torch.cartesian_prod(torch.arange(height), torch.arange(columns)).flip(-1)
    return torch.randn(*positions.shape[:2], width) * (positions[..., :1] >= 0), positions


def _spatial_shapes(model, rows):
    grids = [_GRIDS[row] for row in rows]
    patches, positions = _padded_patches(_CHANNELS * _patch(model) ** 2, grids)
    mask = (positions[..., 0] >= 0).int()
    return {"pixel_values": patches, "spatial_shapes": torch.tensor(grids), "pixel_attention_mask": mask}


def _positioned(model, rows):
    side = getattr(_vision_config(model), "model_patch_size", None) or _patch(model)
    patches, positions = _padded_patches(_CHANNELS * side**2, [_GRIDS[row] for row in rows])
    return {"pixel_values": patches, "image_position_ids": positions}


def _positioned_frames(model, rows):
    patches, positions = _positioned(model, [2 * (row % 2) for row in rows for _ in range(_FRAMES)]).values()
    frames = torch.full((len(rows),), _FRAMES)
    return {"pixel_values_videos": patches, "video_position_ids": positions, "num_frames_per_video": frames}


def _flattened(model, rows):
    """Each patch begins with its column and row, counted from 1. A patch of zeros is padding."""
    patches, positions = _padded_patches(_vision_config(model).patch_embed_hidden_size, [_GRIDS[row] for row in rows])
    return {"flattened_patches": torch.cat([positions + 1, patches], dim=-1)}


def _any_resolution(model, rows):
    """A thumbnail, and then the tiles."""
    shape = _image_shape(model)
    sizes = torch.tensor([_TILES[row] for row in rows]) * shape[-1]
    return {"pixel_values": torch.randn(len(rows), 3, *shape), "image_sizes": sizes}


def _cropped(model, rows):
    pixels, sizes = _any_resolution(model, rows).values()
    patches = pixels.shape[-1] // _patch(model)
    mask = torch.ones(len(rows), 3, patches, patches)
    return {"image_pixel_values": pixels, "image_sizes": sizes, "image_attention_mask": mask}


def _with_local_views(model, rows):
    counts = [int(row == 1) for row in rows]
    shape = _image_shape(model)
    inputs = {"pixel_values": torch.randn(len(rows), *shape), "num_local_patches": counts}
    if sum(counts):
        inputs["pixel_values_local"] = torch.randn(sum(counts), *shape)
    if "patches_grid" in parameters(model):
        inputs["patches_grid"] = [[1, 1]] * len(rows)
    return inputs


def _tiled(model, rows):
    config = _vision_config(model)
    ratios = [list(_TILES[row]) for row in rows]
    tiles = torch.tensor(ratios).prod(-1)
    return {
        "pixel_values": torch.randn(len(rows), 1, config.max_num_tiles, *_image_shape(model)),
        "aspect_ratio_ids": torch.tensor([[config.supported_aspect_ratios.index(ratio) + 1] for ratio in ratios]),
        "aspect_ratio_mask": (torch.arange(config.max_num_tiles) < tiles[:, None, None]).long(),
    }


def _pooled_crops(model, crops):
    """Crops of 4 x 4 patches, and for each token the 4 patches of its image that are pooled into it."""
    patches = torch.randn(sum(crops), 16, _CHANNELS * _patch(model) ** 2)
    return patches, torch.cat([torch.arange(16 * count).view(-1, 4) for count in crops])


def _pooled(model, rows):
    crops = [2 + row % 2 for row in rows]
    patches, pooling = _pooled_crops(model, crops)
    inputs = {"pixel_values": patches, "image_token_pooling": pooling, "image_num_crops": torch.tensor(crops)}
    inputs["image_grids"] = torch.tensor([[2, 2, 2, 2 * (count - 1)] for count in crops])
    if "image_position_ids" in parameters(model):
        positions = torch.cartesian_prod(torch.arange(1), torch.arange(4), torch.arange(4))
        inputs["image_position_ids"] = positions.repeat(sum(crops), 1, 1)
    return inputs


def _pooled_frames(model, rows):
    patches, pooling = _pooled_crops(model, [_FRAMES] * len(rows))
    grids = torch.tensor([[_FRAMES, 2, 2]] * len(rows))
    return {"pixel_values_videos": patches, "video_token_pooling": pooling, "video_grids": grids}


def _bare_patches(model, rows):
    """A token for each patch, with no tower."""
    return {"pixel_values": torch.randn(1, sum(3 + row for row in rows), _CHANNELS * _patch(model) ** 2)}


def _voxels(model, rows):
    side, depth = _patch(model), _vision_config(model).temporal_patch_size
    return {"pixel_values": torch.randn(sum(3 + row for row in rows), depth, side, side, _CHANNELS)}


_BY_TYPE = {"fuyu": _bare_patches, "inkling_mm_model": _voxels}
# By the argument that only this form has.
_FORMS = {
    "image_grid_hw": _flat_grids,
    "target_sizes": _strip,
    "spatial_shapes": _spatial_shapes,
    "image_token_pooling": _pooled,
    "image_position_ids": _positioned,
    "flattened_patches": _flattened,
    "image_pixel_values": _cropped,
    "pixel_values_local": _with_local_views,
    "aspect_ratio_ids": _tiled,
}
_VIDEO_FORMS = {
    "target_sizes_videos": _strips,
    "video_token_pooling": _pooled_frames,
    "video_position_ids": _positioned_frames,
}
