"""A case is a pure function of its seed. Combinations that spcore documents as refused are not drawn."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random
from typing import Any

DENSE = ("llama", "qwen3", "gemma", "phi3", "gpt_neox")
WINDOWED = ("mistral", "qwen2", "gemma2", "gemma3_text")
MOE = ("mixtral", "qwen3_moe", "gpt_oss")
LATENT = ("deepseek_v3",)
ALIBI = ("falcon", "mpt")
SPARSE = ("glm_moe_dsa", "deepseek_v32")
DELTA_NET = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
DECODERS = DENSE + WINDOWED + MOE + LATENT + ALIBI + SPARSE + DELTA_NET

VISION_TOWERS = ("vit", "clip_vision_model", "siglip_vision_model", "siglip2_vision_model", "internvl_vision")
TEXT_TOWERS = ("clip_text_model", "siglip_text_model", "siglip2_text_model")
CONTRASTIVE = ("clip", "siglip", "siglip2")
FIXED_SIZE_VLMS = ("llava", "paligemma", "gemma3", "idefics2", "idefics3", "smolvlm", "internvl")
GRID_VLMS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
LANGUAGE_MODELS = DECODERS + FIXED_SIZE_VLMS + GRID_VLMS

# How often each kind of model is drawn.
_KINDS = {
    DENSE: 4,
    WINDOWED: 3,
    MOE: 3,
    LATENT: 1.5,
    ALIBI: 2,
    SPARSE: 2,
    DELTA_NET: 1.5,
    VISION_TOWERS: 1.5,
    TEXT_TOWERS: 0.5,
    CONTRASTIVE: 1,
    FIXED_SIZE_VLMS: 2.5,
    GRID_VLMS[:3]: 3.5,
    GRID_VLMS[3:]: 1,
}
_RANKS = {2: 8, 3: 6, 4: 5, 5: 1, 6: 2, 7: 1, 8: 2}  # a case costs in proportion to its ranks
# Patches on an image's side, where the projector's pooling or pixel shuffle limits them.
_SIDES = {"gemma3": (4, 5, 7), "idefics3": (2, 4, 6), "smolvlm": (2, 4, 6), "internvl": (2, 4, 6)}
_TAKES_AN_EXTRA_LAYER = ("llama", "qwen3", "gemma", "phi3", "mistral", "qwen2", "mixtral", "qwen3_moe", "deepseek_v3")

Grid = tuple[int, int, int]  # frames, height and width, in merged patches; more than one frame is a video


@dataclass(frozen=True)
class Shape:
    """side: patches on a side of a fixed-size image. grids: the images and videos of each row."""

    rows: int = 1
    length: int = 16
    padding: str | None = None
    packed: bool = False
    labels: bool = True
    side: int | None = None
    grids: tuple[tuple[Grid, ...], ...] = ()


@dataclass(frozen=True)
class Use:
    """late: LoRA, freezing, checkpointing and hooks come after `parallelize`, not before it."""

    lora: bool = False
    frozen: str | None = None
    checkpointing: str | None = None
    subclass: str | None = None
    steering: str | None = None
    perturbation: bool = False
    recording: bool = False
    late: bool = False
    autograd_grad: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Case:
    """options: for `parallelize`. keywords: for each call, beside the batch."""

    seed: int
    family: str
    ranks: int
    shape: Shape = Shape()
    use: Use = Use()
    options: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)

    def random(self, purpose: str) -> Random:
        """A stream for the finer choices, such as which layer gets a hook. It is the same in every process."""
        return Random(f"{self.seed} {purpose}")

    def __str__(self) -> str:
        shape = {**vars(self.shape), "labels": None, "no_labels": not self.shape.labels}
        parts = [_words(self.options), _words(shape), _words(self.keywords, keep_false=True), _words(vars(self.use))]
        return " | ".join(filter(None, [f"seed {self.seed}: {self.family} on {self.ranks} ranks", *parts]))


def _words(settings: dict[str, Any], keep_false: bool = False) -> str:
    shown = {name: value for name, value in settings.items() if value or keep_false}
    return ", ".join(name if value is True else f"{name}={value}" for name, value in shown.items())


def draw_case(seed: int) -> Case:
    random = Random(seed)
    family, ranks = random.choice(_weighted(random, _KINDS)), _weighted(random, _RANKS)
    use = _draw_use(random, family)
    options = _draw_options(random, ranks, use)
    shape = _draw_shape(random, family, ranks, use, long=options["tile_mlp"])
    keywords = {}
    if family in LANGUAGE_MODELS and random.random() < 0.7:
        keywords["use_cache"] = False
    if family in MOE and use.subclass != "extra layer" and random.random() < 0.4:
        keywords["output_router_logits"] = True
    return Case(seed, family, ranks, shape, use, options, keywords)


def _weighted(random: Random, weights: dict[Any, float]) -> Any:
    return random.choices(list(weights), list(weights.values()))[0]


def _maybe(random: Random, chance: float, choices: list[Any]) -> Any:
    return random.choice(choices) if random.random() < chance else None


def _draw_use(random: Random, family: str) -> Use:
    frozen = ["first layer", "all but the last layer", "random half"]
    subclasses = ["plain object"]
    checkpointing = ["reentrant", "non-reentrant", "selective"]
    if family in LANGUAGE_MODELS:
        frozen.append("embeddings")
        subclasses.append("stored loss")
    if family in FIXED_SIZE_VLMS + GRID_VLMS:
        frozen += ["vision tower", "vision tower", "vision tower", "decoder"]
    if family in _TAKES_AN_EXTRA_LAYER:
        subclasses += ["extra layer", "extra layer"]
    checkpointed = _maybe(random, 0.5, checkpointing)
    return Use(
        lora=random.random() < 0.25,
        frozen=_maybe(random, 0.3, frozen),
        checkpointing=checkpointed,
        subclass=_maybe(random, 0.3, subclasses),
        steering=_maybe(random, 0.15, ["parameter", "tensor"]),
        perturbation=family in LANGUAGE_MODELS and random.random() < 0.15,
        recording=random.random() < 0.15,
        late=random.random() < 0.4,
        autograd_grad=checkpointed != "reentrant" and random.random() < 0.15,  # torch refuses the two together
        error=_maybe(random, 0.25, ["forward hook", "gradient hook", "forward kernel", "backward kernel"]),
    )


def _draw_options(random: Random, ranks: int, use: Use) -> dict[str, Any]:
    strategy = random.choice(["auto", "ulysses", "ring", "hybrid"])
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    return {
        "strategy": strategy,
        "ulysses_size": _maybe(random, 0.5, divisors) if strategy in ("auto", "hybrid") else None,
        "keep_logits": random.random() < 0.3,
        "tile_mlp": random.random() < 0.15,
        "offload_activations": use.checkpointing is not None and random.random() < 0.3,
    }


def _draw_shape(random: Random, family: str, ranks: int, use: Use, long: bool) -> Shape:
    labels = use.subclass == "stored loss" or random.random() < 0.7
    rows = random.choice([1, 1, 2, 3])
    length = random.randint(1, ranks) if random.random() < 0.2 else random.randint(ranks + 1, 45)
    if family in DECODERS:
        if long and random.random() < 0.5:  # an MLP is tiled only if a rank has more tokens than features
            length += 50 * ranks // rows
        length = max(length, 2 if labels else 1)
        padding = _maybe(random, 0.35, ["left", "right", "both"])
        return Shape(rows, length, padding, packed=padding is None and random.random() < 0.4, labels=labels)
    if family in GRID_VLMS:
        grids = _draw_grids(random, rows)
        return Shape(len(grids), max(length, 2), _maybe(random, 0.4, ["left", "right"]), labels=labels, grids=grids)
    side = None if family in TEXT_TOWERS else random.choice(_SIDES.get(family, (2, 3, 4, 5, 7)))
    if family in FIXED_SIZE_VLMS:
        return Shape(2, length, _maybe(random, 0.4, ["right"]), labels=labels, side=side)
    if family in CONTRASTIVE:
        return Shape(max(rows, 2), length, labels=labels, side=side)  # one pair's loss is a constant
    return Shape(rows, length, labels=labels and family == "vit", side=side)


def _draw_grids(random: Random, rows: int) -> tuple[tuple[Grid, ...], ...]:
    if random.random() < 0.4:
        height, width = random.choice([(11, 11), (random.randint(1, 13), random.randint(1, 13))])
        return (((1, height, width),),)

    def grid() -> Grid:
        return random.choice([1, 1, 1, 2, 3]), random.randint(1, 5), random.randint(1, 5)

    return tuple(tuple(grid() for _ in range(random.choice([0, 1, 1, 2]))) for _ in range(rows))
