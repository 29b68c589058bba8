"""Builds tiny, random, real transformers checkpoints, with no download."""

import copy
import functools
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

BOS, EOS, TURN_START, TURN_END = "<s>", "</s>", "<|im_start|>", "<|im_end|>"
# Ids 0 to 4. Without the last, Qwen2Tokenizer would add it and outgrow the embedding.
SPECIAL_TOKENS = [BOS, EOS, TURN_START, TURN_END, "<|endoftext|>"]
VOCAB_SIZE = 512

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_CORPUS = """
system user assistant You are a friendly companion who answers every question with care.
Hello there, how was your morning? I walked along the river and watched the boats come home.
Tell me a story about a dragon who keeps a lighthouse, and about the sailor that she rescued.
The weather turned cold, so we lit a fire, baked some bread and talked until the stars were out.
What should I cook tonight? Perhaps soup with carrots, onions, lentils and a little pepper.
Thank you, that sounds wonderful! Would you like to hear which books I have been reading?
People often think that music and mathematics are different, but both are made of patterns.
"""

_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 64}
_HYBRID = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}

# Any other model type gets the plain decoder's sizes.
_SIZES = {
    "qwen3": _DECODER | {"head_dim": 64},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _DECODER | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": _DECODER | _EXPERTS,
    "olmoe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma": _DECODER | {"head_dim": 64},
    "gemma2": _DECODER | _GEMMA,
    "gemma3_text": _DECODER | _GEMMA,
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "qwen3_5_text": _DECODER | _HYBRID,
    "qwen3_5_moe_text": _DECODER | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512},
}


def build_model(
    folder,
    architecture="llama",
    *,
    dtype=torch.bfloat16,
    seed=0,
    chat_template=True,
    max_shard_size="1GB",
    **config_overrides,
) -> Path:
    """Save a checkpoint of this `model_type` in `folder`, and return the folder.

    `chat_template` is True for ChatML, False for none, or a template's text. `dtype` is a
    torch dtype or its name. The other keywords go to the model's config.
    """
    folder = Path(folder)
    settings = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": SPECIAL_TOKENS.index(BOS),
        "eos_token_id": SPECIAL_TOKENS.index(EOS),
        "pad_token_id": None,
        # At the usual 0.02 the layers barely matter, and the model repeats its last token.
        "initializer_range": 0.1,
    }
    settings |= copy.deepcopy(_SIZES.get(architecture, _DECODER)) | config_overrides
    config = transformers.AutoConfig.for_model(architecture, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:  # norms and biases start constant, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
            elif "embed" in name and architecture.startswith("gemma"):
                parameter.mul_(0.2)  # Gemma scales embeddings up until they drown the layers
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder, chat_template=chat_template)
    return folder


def build_seeing_model(folder, architecture, decoder, *, dtype=torch.float32, **text) -> Path:
    """Save a model with a vision tower, whose text decoder has the `model_type` `decoder`."""
    text = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.1, "model_type": decoder} | text
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
    tower |= {"num_attention_heads": 2, "num_heads": 2, "embed_dim": 32, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=copy.deepcopy(_SIZES.get(decoder, _DECODER)) | text,
        vision_config=tower,
        tie_word_embeddings=decoder.startswith("gemma"),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    transformers.utils.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return Path(folder)


def build_adapter(folder, base, *, seed=0, rank=4, alpha=8, targets=None, strength=0.1) -> Path:
    """Save a random LoRA for the checkpoint in `base` as peft would, and return the folder.

    `targets` names layers, as in `["q_proj"]`. Without it, every linear one of the decoder's is.
    """
    folder = Path(folder)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base)
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and (name.rpartition(".")[2] in targets if targets else ".layers." in name)
    }
    random = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": torch.randn(shape, generator=random)
        * strength
        for name, layer in layers.items()
        for side, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank)))
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    return folder


def save_tokenizer(folder, *, chat_template=True):
    """Save a byte-level BPE tokenizer of VOCAB_SIZE tokens that starts each text with BOS."""
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token=BOS,
        eos_token=EOS,
        chat_template=CHATML if chat_template is True else chat_template or None,
    ).save_pretrained(folder)


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A $B", special_tokens=[(BOS, 0)]
    )
    return tokenizer.to_str()
