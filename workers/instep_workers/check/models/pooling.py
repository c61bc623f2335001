"""Small embedders and rerankers, in sentence-transformers' layout."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_lowercase, digits, punctuation
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from tokenizers.models import WordPiece
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from instep_workers.check.models.families import FAMILIES, Settings
from instep_workers.check.models.text import SMALL_VOCAB, randomize

_SPECIAL = {"cls": "[CLS]", "pad": "[PAD]", "sep": "[SEP]", "unk": "[UNK]"}
_SHARED: Settings = {"vocab_size": SMALL_VOCAB, "max_position_embeddings": 322, "pad_token_id": 1}
_ENCODER = {
    "hidden_size": 72,
    "num_attention_heads": 3,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
}
_BODIES: dict[str, Settings] = {
    "bert": {"model_type": "bert", **_ENCODER},
    "xlm-roberta": {"model_type": "xlm-roberta", **_ENCODER, "type_vocab_size": 1},
    "mpnet": {"model_type": "mpnet", **_ENCODER},
    "qwen3": FAMILIES["qwen3"] | {"tie_word_embeddings": False},
}

Module = tuple[str, Mapping[str, Any]]
"""A class of sentence-transformers, and its settings."""
NORMALIZE: Module = "Normalize", {}


def pooled_by(*modes: str, **settings: Any) -> Module:
    return "Pooling", {"embedding_dimension": 72, "pooling_mode": modes, **settings}


def dense(inputs: int, outputs: int, activation: str = "Tanh", *, bias: bool = True) -> Module:
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", {**sizes, "bias": bias, "activation_function": f"torch.nn.{activation}"}


_EVERY_MODE = pooled_by("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
# Each one's body and modules. One with no modules has a classifier.
POOLING_MODELS: dict[str, tuple[str, Sequence[Module]]] = {
    "bert": ("bert", [pooled_by("mean"), NORMALIZE]),
    "bert-dense": (
        "bert",
        [_EVERY_MODE, NORMALIZE, dense(432, 40), dense(40, 24, "Identity", bias=False)],
    ),
    "xlm-roberta": ("xlm-roberta", [pooled_by("cls"), NORMALIZE]),
    "mpnet": ("mpnet", [pooled_by("mean"), NORMALIZE]),
    "qwen3-embedder": ("qwen3", [pooled_by("lasttoken"), NORMALIZE]),
    "bert-reranker": ("bert", []),
    "xlm-roberta-reranker": ("xlm-roberta", []),
    "qwen3-classifier": ("qwen3", []),
    "qwen3-reranker": ("qwen3", [("LogitScore", {"true_token_id": 9, "false_token_id": 5})]),
}


def save_pooling_model(
    folder: Path, name: str, modules: Sequence[Module] | None = None, **overrides: Any
) -> Path:
    """With a tokenizer that has a token for each letter. `modules` replace the model's own."""
    body, own = POOLING_MODELS[name]
    modules = own if modules is None else modules
    kinds = [kind for kind, _ in modules]
    settings: Settings = _SHARED | _BODIES[body] | overrides
    kind: Any = AutoModelForCausalLM if "LogitScore" in kinds else AutoModel
    if not modules:
        kind, settings = AutoModelForSequenceClassification, {"num_labels": 1, **settings}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(**settings))
    randomize(model)
    model.save_pretrained(folder)
    _save_tokenizer(folder, typed=body == "bert")
    if modules:
        _save_modules(folder, modules)
    if "LogitScore" in kinds:
        _write(folder / "sentence_bert_config.json", {"transformer_task": "text-generation"})
        _write(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    return folder


def _save_modules(folder: Path, modules: Sequence[Module]) -> None:
    listed = [("Transformer", "")]
    for index, (kind, settings) in enumerate(modules, 1):
        listed.append((kind, path := f"{index}_{kind}"))
        (folder / path).mkdir()
        if settings:
            _write(folder / path / "config.json", settings)
        if kind == "Dense":
            sizes = settings["in_features"], settings["out_features"]
            layer = torch.nn.ModuleDict({"linear": torch.nn.Linear(*sizes, bias=settings["bias"])})
            randomize(layer, index)
            save_file(layer.state_dict(), folder / path / "model.safetensors")
    packages = {"LogitScore": "cross_encoder.modules.logit_score"}
    entries = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.{packages.get(kind, 'models')}.{kind}",
        }
        for index, (kind, path) in enumerate(listed)
    ]
    _write(folder / "modules.json", entries)


def _save_tokenizer(folder: Path, *, typed: bool) -> None:
    letters = ascii_lowercase + digits
    words = [*_SPECIAL.values(), *letters, *punctuation, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair=f"[CLS] $A [SEP] $B:{typed:d} [SEP]:{typed:d}",
        special_tokens=[(word, words.index(word)) for word in ("[CLS]", "[SEP]")],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": 320,
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        **{f"{role}_token": word for role, word in _SPECIAL.items()},
    }
    _write(folder / "tokenizer_config.json", settings)


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))
