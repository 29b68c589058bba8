"""An artifact's tokenizer.json, read by the tokenizers library alone, equals AutoTokenizer."""

import io
import json

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from modelyard.services.quantizer import tokenizing
from modelyard.services.quantizer.families import FAMILIES
from modelyard.services.quantizer.sources import open_folder
from modelyard.services.quantizer.tokenizer_files import read_tokenizer_files
from tests.quantizer.checkpoints import edit_json, json_of, quantize
from tests.tiny_models import CHATML

TEXTS = [
    "Hello there, how was your morning?",
    "  two spaces,\ttabs\n\nand 12345 numbers, I'LL say ",
    "<s>café and cafe\u0301 😀</s> after<|im_end|>x <bos> y",
    "",
]
SPECIALS = [
    "<unk>",
    "<s>",
    "</s>",
    "<|endoftext|>",
    "<|im_end|>",
    "<bos>",
    "<eos>",
    "<pad>",
    "<mask>",
]
CLASSES = [
    "PreTrainedTokenizerFast",
    "GPT2Tokenizer",
    "Qwen2Tokenizer",
    "LlamaTokenizerFast",
    "GemmaTokenizer",
]


def assert_equal_to_auto_tokenizer(artifact, source):
    alone = Tokenizer.from_file(str(artifact / "tokenizer.json"))
    config = json_of(artifact / "tokenizer_config.json")
    for folder in (source, artifact):
        auto = AutoTokenizer.from_pretrained(folder)
        assert (config.get("bos_token"), config.get("eos_token")) == (
            auto.bos_token,
            auto.eos_token,
        )
        assert alone.get_vocab() == auto.get_vocab()
        for text in TEXTS:
            ids = auto(text).input_ids
            assert alone.encode(text).ids == ids
            assert alone.decode(ids, skip_special_tokens=False) == auto.decode(ids)


def odd_tokenizer(*, byte_level):
    """Its pipeline is unlike any class's, so that each class's changes to it show."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    last = pre_tokenizers.ByteLevel() if byte_level else pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), last])
    tokenizer.decoder = decoders.ByteLevel() if byte_level else decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=SPECIALS, show_progress=False)
    tokenizer.train_from_iterator(TEXTS[:2], trainer)
    return tokenizer


async def prepare(source, model_type, tmp_path):
    config = json.dumps({"model_type": model_type})
    (source / "config.json").write_text(config)
    files = await read_tokenizer_files(open_folder(str(source)))
    artifact = tmp_path / "artifact"
    artifact.mkdir(exist_ok=True)
    (artifact / "config.json").write_text(config)
    for name, data in tokenizing.prepare_tokenizer(files, config.encode()).files.items():
        (artifact / name).write_bytes(data)
    return artifact


@pytest.mark.parametrize("declared", CLASSES)
@pytest.mark.parametrize("family", FAMILIES)
async def test_the_common_classes_need_no_transformers(tmp_path, monkeypatch, family, declared):
    monkeypatch.delattr(tokenizing, "_ask_transformers")
    odd_tokenizer(byte_level=declared in CLASSES[:3]).save(str(tmp_path / "tokenizer.json"))
    for options in ({}, {"add_prefix_space": True, "legacy": True}, {"add_prefix_space": False}):
        config = {"tokenizer_class": declared, "eos_token": "</s>", "add_bos_token": True} | options
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        assert_equal_to_auto_tokenizer(await prepare(tmp_path, family, tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "pad_token": "[PAD]"}),
        ("llama", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}),
        ("gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
        ("gpt2", {}),
    ],
    ids=str,
)
async def test_any_other_tokenizer_is_left_to_transformers(tmp_path, model_type, config):
    odd_tokenizer(byte_level=True).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    artifact = await prepare(tmp_path, model_type, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", auto_map=...)
    assert_equal_to_auto_tokenizer(artifact, tmp_path)


async def test_only_tokenizer_model(model, out):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        minloglevel=2,
    )
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_bytes(trained.getvalue())
    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    await quantize(model, out)
    assert_equal_to_auto_tokenizer(out, model)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = Tokenizer.from_file(str(out / "tokenizer.json")).encode(TEXTS[0]).ids
    assert ids == [pieces.bos_id(), *pieces.encode(TEXTS[0])]


async def test_only_vocab_json_with_merges_txt(model, out):
    original = Tokenizer.from_file(str(model / "tokenizer.json"))
    original.model.save(str(model))
    (model / "tokenizer.json").unlink()
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    await quantize(model, out)
    assert_equal_to_auto_tokenizer(out, model)
    converted = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert converted.encode(TEXTS[0]).ids == original.encode(TEXTS[0], add_special_tokens=False).ids


async def test_special_tokens_map_is_folded_into_the_config(model, out):
    token = {"content": "<|im_end|>", "lstrip": False, "normalized": False, "rstrip": False}
    (model / "special_tokens_map.json").write_text(json.dumps({"eos_token": token}))
    await quantize(model, out)
    assert json_of(out / "tokenizer_config.json")["eos_token"] == "<|im_end|>"
    assert_equal_to_auto_tokenizer(out, model)


async def test_truncation_and_padding_left_from_training_are_removed(model, out):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4, pad_token="</s>", pad_id=1)
    tokenizer.save(str(model / "tokenizer.json"))
    await quantize(model, out)
    assert_equal_to_auto_tokenizer(out, model)


@pytest.mark.parametrize(
    "saved", [CHATML, [{"name": "default", "template": CHATML}], {"default": CHATML}]
)
async def test_a_chat_template_in_the_config_gets_its_own_file(model, out, saved):
    (model / "chat_template.jinja").unlink()
    edit_json(model / "tokenizer_config.json", chat_template=saved)
    assert (await quantize(model, out)).model.has_chat_template
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML


async def test_no_chat_template_no_pad_token_and_several_eos_ids(model, out):
    (model / "chat_template.jinja").unlink()
    edit_json(model / "generation_config.json", eos_token_id=[1, 3])
    assert not (await quantize(model, out)).model.has_chat_template
    assert json_of(out / "generation_config.json")["eos_token_id"] == [1, 3]
    assert AutoTokenizer.from_pretrained(out).pad_token is None
