"""Pre-tokenizers, which cut text into words before byte-level BPE. A GGUF file only names them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Splitter:
    patterns: tuple[str, ...]
    """Each cuts further what the one before it left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken without merging."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
# Spelt out, since a case-blind match would take the long s, "ſ", as well.
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CAPITAL, _SMALL = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"


def _words(word: str, number: str, letters: str = r"\p{L}", tail: str = r"\r\n") -> tuple[str]:
    return (rf"{word}|{number}| ?[^\s{letters}\p{{N}}]+[{tail}]*|\s*[\r\n]+|{_SPACES}",)


_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_MARKED_WORD = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORD = f"{_LEAD}{_CAPITAL}*{_SMALL}+|{_LEAD}{_CAPITAL}+{_SMALL}*"
_CONTRACTED_WORD = "|".join(f"{word}(?:{_CONTRACTION})?" for word in _CASED_WORD.split("|"))
# Kimi's words are cased by Unicode's categories, and Chinese characters make words of their own.
_KIMI_CAPITAL, _KIMI_SMALL = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI_WORD = (
    rf"\p{{Han}}+|{_LEAD}(?:{_KIMI_CAPITAL}*{_KIMI_SMALL}+)(?i:{_CONTRACTION})?"
    rf"|{_LEAD}(?:{_KIMI_CAPITAL}+{_KIMI_SMALL}*)(?i:{_CONTRACTION})?"
)
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)
_UNPUNCTUATED = r" ?[^(\s|.,!?…。，、।۔،)]+"

_GROUPS = {
    "gpt-2 phi-2 mpt olmo granite-docling gigachat a.x-4.0 mellum trillion exaone4": Splitter(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitter(
        (r"\p{N}", _GPT2)
    ),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open": Splitter(
        _words(_WORD, r"\p{N}")
    ),
    "qwen35": Splitter(_words(_MARKED_WORD, r"\p{N}", letters=r"\p{L}\p{M}")),
    "smaug-bpe dbrx": Splitter(_words(_WORD, r"\p{N}{1,3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 pixtral midm-2.0": Splitter(
        _words(_WORD, r"\p{N}{1,3}"), whole_words=True, adds_bos=True
    ),
    "tekken": Splitter(
        _words(_CASED_WORD, r"\p{N}", tail=r"\r\n/"), whole_words=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2": Splitter(_words(_CONTRACTED_WORD, r"\p{N}{1,3}", tail=r"\r\n/")),
    "minicpm5": Splitter((r"\p{N}{1,3}", *_words(_WORD, r"\p{N}+")), whole_words=True),
    "ufakzeka": Splitter(_words(rf"{_LEAD}\p{{L}}+", r"\p{N}")),
    "seed-coder": Splitter((rf"{_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|\s*[\r\n]+|{_SPACES}",)),
    "deepseek-coder": Splitter(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
    "deepseek-v3": Splitter((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS)),
    "kimi-k2": Splitter(_words(_KIMI_WORD, r"\p{N}{1,3}"), whole_words=True),
    "glm4 glm5": Splitter(_words(_WORD, r"\p{N}{1,3}"), whole_words=True),
    "poro-chat bloom": Splitter((_UNPUNCTUATED,)),
    "viking": Splitter((_UNPUNCTUATED, r"\p{N}")),
}
SPLITTERS = {name: rules for names, rules in _GROUPS.items() for name in names.split()}
