"""The benchmark's models and batches. Weights and tokens are random, from fixed seeds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
import transformers

DECODER = dict(
    hidden_size=256,
    intermediate_size=704,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_hidden_layers=2,
    vocab_size=4096,
    max_position_embeddings=1 << 17,
)
DOCUMENTS = (2048, 256, 1024, 512, 1536, 768, 256, 1280, 512)
IMAGE, VIDEO, VISION_START, VISION_END = range(4092, 4096)
VISION = dict(
    text_config=dict(
        DECODER,
        rope_parameters=dict(rope_type="default", rope_theta=1e6, mrope_section=[4, 6, 6]),
        bos_token_id=1,
        eos_token_id=2,
    ),
    vision_config=dict(
        depth=4, fullatt_block_indexes=[1, 3], hidden_size=256, intermediate_size=704, num_heads=8, out_hidden_size=256
    ),
    image_token_id=IMAGE,
    video_token_id=VIDEO,
    vision_start_token_id=VISION_START,
    vision_end_token_id=VISION_END,
)
GLM4V = dict(
    text_config=dict(
        VISION["text_config"],
        rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[2, 3, 3]),
    ),
    # In this model, `out_hidden_size` is also the width of the blocks' MLPs.
    vision_config=dict(depth=4, hidden_size=256, intermediate_size=704, num_heads=8, out_hidden_size=256),
    image_token_id=IMAGE,
    video_token_id=VIDEO,
    image_start_token_id=VISION_START,
    image_end_token_id=VISION_END,
)
GLM_DSA = dict(
    DECODER,
    num_key_value_heads=8,
    q_lora_rank=128,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=32,
    index_n_heads=16,
    index_head_dim=32,
    index_topk=256,
    indexer_types=["full", "full"],
    mlp_layer_types=["dense", "dense"],
)
QWEN3_NEXT = dict(
    DECODER,
    num_hidden_layers=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    mlp_only_layers=[0, 1, 2, 3],
    head_dim=32,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
QWEN4 = dict(  # the indexer and the residual streams keep their published sizes
    DECODER,
    num_hidden_layers=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    head_dim=32,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
NEMOTRON_H = dict(
    DECODER,
    num_hidden_layers=8,
    layers_block_type=["linear_attention", "mlp"] * 3 + ["full_attention", "mlp"],
    head_dim=32,
    mamba_num_heads=16,
    mamba_head_dim=32,
    n_groups=2,
    ssm_state_size=32,
)
KIMI_LINEAR = dict(
    DECODER,
    num_hidden_layers=4,
    num_key_value_heads=8,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    mlp_layer_types=["dense"] * 4,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=32,
    linear_num_heads=8,
    linear_head_dim=32,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
# The window of 128, the compression by 4 and 128, the top 512 and the four streams are the config's published defaults.
DEEPSEEK_V4 = dict(
    DECODER,
    num_key_value_heads=1,
    layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
    mlp_layer_types=["moe", "moe"],
    intermediate_size=352,  # there is no dense MLP: a token's one routed expert and the shared one add up to 704
    n_routed_experts=4,
    num_experts_per_tok=1,
    head_dim=32,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    index_n_heads=16,
    index_head_dim=32,
)
T5 = dict(  # the buckets of the relative bias are the config's published defaults
    d_model=256,
    d_ff=704,
    d_kv=32,
    num_heads=8,
    num_layers=2,
    num_decoder_layers=2,
    vocab_size=4096,
    dropout_rate=0.0,
    decoder_start_token_id=0,
)
SMOLLM2_135M = dict(
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    num_hidden_layers=30,
    vocab_size=49152,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
LLAMA_1B = dict(
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    num_hidden_layers=16,
    vocab_size=128256,
    max_position_embeddings=1 << 19,
    tie_word_embeddings=True,
)


@dataclass(frozen=True)
class Case:
    """documents: the lengths of the packed texts. images: each one's patches, as (height, width).

    contenders: who runs unless others are asked for. stock_rounds: a limit, where stock takes minutes.
    new_tokens: generate this many, in place of a training step. options: for `spcore.parallelize`.
    target: for an encoder-decoder, the number of tokens in its decoder. The documents are its encoder's.
    answers: how many batch rows there are, and how many tokens follow the one document in each.
    same_prompt: whether that document is the same in all those rows.
    ties: rounding may flip a choice between two keys of all but equal score, so an error is shown, not judged.
    """

    title: str
    model_type: str
    config: dict
    documents: tuple[int, ...] = (8192,)
    images: tuple[tuple[int, int], ...] = ()
    contenders: tuple[str, ...] = ("stock", "spcore")
    stock_rounds: int | None = None
    new_tokens: int = 0
    target: int = 0
    answers: tuple[int, int] | None = None
    same_prompt: bool = True
    ties: bool = False
    ranks: int = 2
    dtype: torch.dtype = torch.float32
    checkpointing: bool = False
    options: dict = field(default_factory=dict)

    @property
    def model_class(self):
        config = transformers.CONFIG_MAPPING[self.model_type]
        if self.target:
            return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[config]
        mapping = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING" if self.images else "MODEL_FOR_CAUSAL_LM_MAPPING"
        return getattr(transformers, mapping)[config]

    @property
    def tokens(self):
        if self.answers:
            rows, length = self.answers
            return rows * (self.documents[0] + length)
        return sum(self.documents) + sum(height * width // 4 for height, width in self.images)

    def model(self, device):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.model_type, **self.config)
        implementation = "sdpa" if self.model_class._supports_sdpa else "eager"
        with device:
            model = self.model_class._from_config(config, attn_implementation=implementation, dtype=self.dtype)
        if self.checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        return model.train(not self.new_tokens)

    def batch(self, device):
        torch.manual_seed(1)
        if self.answers:
            return {name: tensor.to(device) for name, tensor in self._with_answers().items()}
        tokens = torch.randint(3, IMAGE, (1, sum(self.documents)))
        batch = self._with_images(tokens[0]) if self.images else {"input_ids": tokens, "labels": tokens.clone()}
        if self.target:
            batch["labels"] = torch.randint(3, IMAGE, (1, self.target))
        if len(self.documents) > 1:
            batch["position_ids"] = torch.cat([torch.arange(length) for length in self.documents])[None]
            batch["labels"][batch["position_ids"] == 0] = -100
        return {name: tensor.to(device) for name, tensor in batch.items()}

    def _with_answers(self):
        """Every token is scored, the prompts' too."""
        (prompt,) = self.documents
        rows, length = self.answers
        tokens = torch.randint(3, IMAGE, (rows, prompt + length))
        if self.same_prompt:
            tokens[:, :prompt] = tokens[0, :prompt].clone()
        return {"input_ids": tokens, "labels": tokens.clone()}

    def _with_images(self, text):
        spans = [[VISION_START, *[IMAGE] * (height * width // 4), VISION_END] for height, width in self.images]
        tokens = torch.cat([*map(torch.tensor, spans), text[2 * len(spans) :]])[None]
        return {
            "input_ids": tokens,
            "labels": tokens.masked_fill(tokens >= IMAGE, -100),
            "mm_token_type_ids": (tokens == IMAGE).int(),
            "image_grid_thw": torch.tensor([(1, *size) for size in self.images]),
            "pixel_values": torch.randn(sum(height * width for height, width in self.images), 3 * 2 * 14 * 14),
        }

    def short(self):
        """The same model on a few hundred tokens: a warm-up that loads code and leaves little memory behind."""
        documents = (64,) if self.images else (256, 64)[: len(self.documents)]
        if self.answers:
            return replace(self, documents=(32,), answers=(self.answers[0], 8))
        return replace(self, documents=documents, images=((8, 8),) * len(self.images[:2]), target=min(self.target, 64))

    def tiny(self):
        """A form that runs in a moment, to test the benchmark itself."""
        config = self.config if self.model_type != "llama" else DECODER
        window = {"sliding_window": 64} if config.get("sliding_window") else {}
        return replace(self.short(), config={**config, **window}, new_tokens=min(self.new_tokens, 3))


_ALL = ("stock", "spcore", "deepspeed", "ringmaster", "ring", "ulysses")
_WITH_COPIES = (*_ALL, "copies")
_PAIR_WITH_COPIES = ("stock", "spcore", "copies")
_MISTRAL = dict(DECODER, sliding_window=None)
_MANY_IMAGES = ((16, 16), (16, 32), (32, 32), (32, 48)) * 4
_ANSWERS = Case(
    "One prompt, 8 answers",
    "mistral",
    _MISTRAL,
    (2048,),
    answers=(8, 256),
    contenders=("stock", "spcore", "unshared"),
    options={"share_prefixes": True},
)

CPU_CASES = {
    "dense": Case("Dense", "mistral", _MISTRAL, contenders=_WITH_COPIES),
    "packed": Case("Packed", "mistral", _MISTRAL, DOCUMENTS, contenders=_ALL),
    "windowed": Case("Windowed", "mistral", dict(DECODER, sliding_window=1024), contenders=_ALL),
    "one-image": Case("One image", "qwen2_5_vl", VISION, (256,), ((96, 96),), contenders=_ALL),
    "many-images": Case("16 images", "qwen2_5_vl", VISION, (256,), _MANY_IMAGES, contenders=_WITH_COPIES),
    "glm4v": Case("GLM-4V, 16 images", "glm4v", GLM4V, (256,), _MANY_IMAGES),
    "glm-dsa": Case("GLM-DSA", "glm_moe_dsa", GLM_DSA, stock_rounds=1, ties=True),
    "glm-dsa-64k": Case("GLM-DSA, 64K", "glm_moe_dsa", GLM_DSA, (65536,), contenders=("spcore",)),
    "qwen3-next": Case("Qwen3-Next", "qwen3_next", QWEN3_NEXT),
    "qwen4": Case("Qwen4", "qwen4_text", QWEN4, stock_rounds=1, ties=True),
    "nemotron-h": Case("Nemotron-H", "nemotron_h", NEMOTRON_H),
    "kimi-linear": Case("Kimi Linear", "kimi_linear", KIMI_LINEAR, stock_rounds=1),
    "deepseek-v4": Case("DeepSeek-V4", "deepseek_v4", DEEPSEEK_V4, stock_rounds=1, ties=True),
    "t5": Case("T5", "t5", T5, (4096,), target=512),
    "shared-prompt": _ANSWERS,
    "nothing-shared": replace(_ANSWERS, title="8 prompts, 8 answers", same_prompt=False),
    "generation": Case("Generation", "llama", SMOLLM2_135M, (4096,), contenders=_PAIR_WITH_COPIES, new_tokens=33),
}

_CARD = Case("", "llama", LLAMA_1B, ranks=1, dtype=torch.bfloat16, checkpointing=True)
_FRUGAL = {"tile_mlp": True, "offload_activations": True}
GPU_CASES = {
    "1b-dense": replace(_CARD, title="1B, 32K dense", documents=(32768,)),
    "1b-packed": replace(_CARD, title="1B, 32K packed", documents=(4096,) * 8),
    "1b-64k": replace(_CARD, title="1B, 64K", documents=(65536,)),
    "1b-512k": replace(_CARD, title="1B, 512K", documents=(1 << 19,), contenders=("spcore",), options=_FRUGAL),
}
CASES = CPU_CASES | GPU_CASES
