"""Small tokenizers, saved the way each family of models publishes its own."""

import json
import shutil

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from instep_core.checkpoint.model_files import ModelFiles, resolve_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STYLES = ("smollm2", "llama2", "llama2-legacy", "mistral", "llama3", "qwen2", "qwen3")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HEADERS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + 'head|>' + m.role }}\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant\n\n{% endif %}"
)
_INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content.strip() }}{{ eos_token }}{% endgeneration %}"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)
_CORPUS = ["the red green blue tea café, hello world 12 345 user assistant system <s <s <s s>"] * 3


def save_tokenizer(folder, style):
    """Writes a tokenizer in one of STYLES, and returns it as a model without weights."""
    family = {"smollm2": "llama", "llama3": "llama"}.get(style, style)
    config = {"model_type": "llama" if style.startswith("llama2") else family}
    (folder / "config.json").write_text(json.dumps(config))
    if style == "smollm2":
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(resolve_model(SMOLLM2).folder / name, folder)
    else:
        build = _byte_level if style in ("llama3", "qwen2", "qwen3") else _sentencepiece
        pipeline, settings = build(style)
        pipeline.enable_truncation(8)
        pipeline.enable_padding(length=8, pad_token=settings["eos_token"])
        pipeline.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ModelFiles(style, folder, config, {}, ())


def _starts_with(pipeline, token):
    special = [(token, pipeline.token_to_id(token))]
    pipeline.post_processor = processors.TemplateProcessing(f"{token} $A", special_tokens=special)


def _sentencepiece(style):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *learned["vocab"]]
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys([*pieces, "<s"]))}
    merges = [("<", "s"), ("<s", ">")]
    merges += [tuple(pair) for pair in learned["merges"] if tuple(pair) not in merges]
    pipeline = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    pipeline.add_special_tokens(["<unk>", "<s>", "</s>"])
    if style == "mistral":
        pipeline.add_special_tokens(["[INST]", AddedToken("[/INST]", rstrip=True, special=True)])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        pipeline.normalizer = normalizers.Sequence(steps)
    pipeline.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    _starts_with(pipeline, "<s>")
    return pipeline, {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": style == "llama2-legacy",
        "add_bos_token": style != "llama2-legacy",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "chat_template": _INSTRUCTIONS,
    }


def _byte_level(style):
    pipeline = Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(_CORPUS, trainer)
    if style == "llama3":
        pipeline.add_special_tokens(["<|begin_of_text|>", "<|head|>", "<|eot_id|>"])
        _starts_with(pipeline, "<|begin_of_text|>")
        return pipeline, {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|begin_of_text|>",
            "eos_token": "<|eot_id|>",
            "chat_template": _HEADERS,
        }
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    first = pipeline.get_vocab_size()
    pipeline.add_special_tokens(specials[:2])  # The rest are only in the settings.
    return pipeline, {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            first + index: {"content": text, "special": text in specials, "normalized": False}
            for index, text in enumerate([*specials, "<think>", "</think>"])
        },
        "chat_template": [
            {"name": "tool_use", "template": "unused"},
            {"name": "default", "template": CHATML},
        ],
    }
