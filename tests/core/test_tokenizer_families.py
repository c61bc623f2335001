"""Token ids equal AutoTokenizer's for every family, whichever class its files declare."""

import json

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_workers.models.registry import _BUILDERS
from tests.support.scripts import SCRIPTS, TEXTS

BYTE_LEVEL_CLASSES = (None, "PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer")
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer")


@pytest.fixture(scope="module")
def pipelines():
    """Trained with no word splitter, so that any splitter shows in the ids."""
    byte_level = Tokenizer(models.BPE())
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    byte_level.decoder = decoders.ByteLevel()
    spaced = Tokenizer(models.BPE())
    spaced.normalizer = normalizers.Replace(" ", "▁")
    spaced.decoder = decoders.Replace("▁", " ")
    for pipeline, alphabet in (byte_level, pre_tokenizers.ByteLevel.alphabet()), (spaced, []):
        trainer = trainers.BpeTrainer(
            vocab_size=600,
            initial_alphabet=alphabet,
            special_tokens=["<unk>", "<s>", "</s>"],
            show_progress=False,
        )
        pipeline.train_from_iterator(TEXTS, trainer)
    return dict.fromkeys(BYTE_LEVEL_CLASSES, byte_level) | dict.fromkeys(
        SENTENCEPIECE_CLASSES, spaced
    )


def load(folder, family, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} | settings))
    return load_tokenizer(resolve_model(str(folder), weights=False))


def assert_same(ours, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in (*TEXTS, "a</s> b</s>c"):
        ids = ours.encode(text)
        assert ids == theirs.encode(text), text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.size == len(theirs)
    assert ours.named_tokens == theirs.special_tokens_map


@pytest.mark.parametrize("family", _BUILDERS)
def test_ids_equal_those_of_transformers(tmp_path, pipelines, family):
    for declared, pipeline in pipelines.items():
        if declared in SENTENCEPIECE_CLASSES and family.startswith("qwen"):
            continue  # transformers reads such a vocabulary as bytes, and loses most of the text.
        pipeline.save(str(tmp_path / "tokenizer.json"))
        assert_same(load(tmp_path, family, tokenizer_class=declared), tmp_path)


@pytest.mark.parametrize("script", ["Thai", "Devanagari"])
def test_qwen3_5_keeps_marks_in_their_words_whatever_class_it_declares(tmp_path, pipelines, script):
    pipelines[None].save(str(tmp_path / "tokenizer.json"))
    older, newer = (
        load(tmp_path, family, tokenizer_class="Qwen2Tokenizer").encode(SCRIPTS[script])
        for family in ("qwen3", "qwen3_5")
    )
    assert len(newer) < len(older)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_sentencepiece_model_serves_alone(tmp_path, family):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    ours = load(tmp_path, family, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    assert_same(ours, tmp_path)
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in SCRIPTS.values():
        assert ours.encode(text) == original.encode(text, add_bos=True)


def test_a_tokenizer_model_of_another_format_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(ConfigError, match=r"tokenizer\.model is not a SentencePiece model"):
        load(tmp_path, "llama", tokenizer_class="LlamaTokenizer")


def test_added_tokens_of_older_saves_count(tmp_path, pipelines):
    pipelines[None].save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<extra>": 600}))
    assert load(tmp_path, "llama").encode("<extra>") == [600]


def test_the_end_token_is_special_even_if_the_files_say_otherwise(tmp_path, pipelines):
    pipeline = Tokenizer.from_str(pipelines[None].to_str())
    pipeline.add_tokens(["<end>"])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    ours = load(tmp_path, "llama", eos_token="<end>")
    assert ours.encode("a <end> b") == AutoTokenizer.from_pretrained(tmp_path).encode("a <end> b")
    assert ours.end_token_ids == {600}
    assert 600 not in ours.encode("<end>", parse_special=False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, "auto_map"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, pipelines, settings, expected):
    pipelines[None].save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "own.py").write_text("raise SystemExit('ran the code')")
    with pytest.raises(ConfigError, match=expected):
        load(tmp_path, "llama", **settings)
