"""Tokenizes what an embedder or a reranker is to read, as sentence-transformers does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.pooling import PoolingModel
from instep_core.errors import InvalidRequestError, quote
from instep_core.tokenization.texts import Frame, TextEncoder
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.limits.validation import check_text, check_token_ids
from instep_router.prompts.pooling.template import PoolingTemplate
from instep_router.prompts.pooling.truncation import Fit
from instep_router.types.pooling import Embed, Rerank, TextOptions

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_LANGCHAIN = (
    "They may be another tokenizer's: LangChain's OpenAIEmbeddings sends tiktoken's unless it is "
    "given check_embedding_ctx_length=False. Send text, or set add_special_tokens to vouch for "
    "them: true adds the special tokens, and false reads the ids as they are."
)


class Tokenized(NamedTuple):
    """One text or pair, with its special tokens."""

    ids: list[int]
    truncated: bool
    second_start: int | None = None
    """Where the tokens of type 1 begin."""


class PoolingCodec:
    """Applies a model's prompts, template and length. Safe to share among threads."""

    def __init__(
        self, model: PoolingModel, files: ModelFiles, tokenizer: Tokenizer, template: str
    ) -> None:
        self._model = model
        self._special_ids = tokenizer.special_ids
        variables = model.template_variables
        self._encoder = encoder = TextEncoder(
            tokenizer, lower_case=model.lower_case, template="" if variables is None else template
        )
        self._has_types = files.config.get("type_vocab_size") not in (None, 0, 1)
        self._template = None
        if variables is not None:
            variables = {**tokenizer.named_tokens, **variables}
            pair = model.task == "rerank"
            self._template = PoolingTemplate(template, variables, encoder.trusted, pair=pair)

    def prompt(self, options: TextOptions) -> str:
        """The text that goes before each input, or into the template's system message."""
        model, name = self._model, options.prompt_name
        if options.prompt is not None:
            if name is not None:
                raise InvalidRequestError("Send prompt or prompt_name, not both.", "prompt")
            check_text("prompt", options.prompt)
            return options.prompt
        if name is None and options.role:
            name = next(filter(model.prompts.get, _PROMPT_NAMES[options.role]), None)
        if name is not None and name not in model.prompts:
            known = ", ".join(map(repr, model.prompts)) or "none"
            raise InvalidRequestError(
                f"prompt_name is {quote(name)}, and the model's prompts are: {known}. "
                "Name one of those, or give the text as prompt.",
                "prompt_name",
            )
        return self._encoder.trusted(model.default_prompt if name is None else model.prompts[name])

    def characters(self, asked: Embed | Rerank, prompt: str) -> int:
        """How much there is to tokenize. A prompt is read again with each text."""
        if isinstance(asked, Embed):
            return sum(len(prompt) + len(text) for text in asked.inputs)
        repeats = len(asked.documents) if self._template else 1
        return repeats * (len(prompt) + len(asked.query)) + sum(map(len, asked.documents))

    def unpooled(self, asked: Embed | Rerank, prompt: str) -> int:
        """How many tokens at the start of each text are left out of pooling."""
        if self._model.include_prompt or self._template or not prompt or _has_ids(asked):
            return 0
        frame = self._frame(asked)
        ids = [*frame.before, *self._encoder.encode_one(prompt), *frame.after]
        return len(ids) - bool(ids and ids[-1] in self._special_ids)

    def encode(
        self, asked: Embed | Rerank, prompt: str, limit: int, vocab_size: int
    ) -> Iterator[Tokenized]:
        frame = self._frame(asked)
        fit = Fit(limit, frame.size, asked.text.truncate)
        if isinstance(asked, Rerank):
            check_text("query", asked.query)
            texts = _checked("documents", asked.documents)
            if not self._template:
                return self._pairs(asked, prompt, frame, fit)
            around = self._template.around(prompt, asked.query)
            return self._texts(
                "documents", texts, around, frame, fit, asked.max_tokens_per_document
            )
        if _has_ids(asked):
            return self._id_lists(asked, fit, vocab_size)
        texts = _checked(asked.field, asked.inputs)
        around = self._template.around(prompt, "") if self._template else (prompt, str, "")
        return self._texts(asked.field, texts, around, frame, fit)

    def _frame(self, asked: Embed | Rerank) -> Frame:
        """A template writes its own special tokens."""
        if isinstance(asked, Rerank):
            return Frame() if self._template else self._encoder.pair
        adds = not self._template if asked.add_special_tokens is None else asked.add_special_tokens
        return self._encoder.single if adds else Frame()

    def _texts(
        self,
        field: str,
        texts: Sequence[str],
        around: tuple[str, Callable[[str], str], str],
        frame: Frame,
        fit: Fit,
        most: int | None = None,
    ) -> Iterator[Tokenized]:
        """Each is tokenized with what is `around` it, since a token may span the seam."""
        lead, trim, tail = around
        ends = [len(ids) for ids in self._encoder.encode([lead, tail])]
        if most:
            fit = replace(fit, limit=min(fit.limit, sum(ends) + most))
        for index, ids in enumerate(self._encoder.encode(lead + trim(t) + tail for t in texts)):
            kept = fit.text(f"{field}[{index}]", ids, *ends)
            yield Tokenized([*frame.before, *kept, *frame.after], len(kept) < len(ids))

    def _pairs(self, asked: Rerank, prompt: str, frame: Frame, fit: Fit) -> Iterator[Tokenized]:
        query = self._encoder.encode_one(prompt + asked.query)
        lead = frame.second_type_lead if self._has_types else None
        for index, ids in enumerate(self._encoder.encode(asked.documents)):
            document = fit.keep(ids, asked.max_tokens_per_document or len(ids))
            first, second = fit.pair(f"documents[{index}]", query, document)
            head = [*frame.before, *first, *frame.between]
            yield Tokenized(
                [*head, *second, *frame.after],
                len(first) < len(query) or len(second) < len(ids),
                None if lead is None else len(head) - lead,
            )

    def _id_lists(self, asked: Embed, fit: Fit, vocab_size: int) -> Iterator[Tokenized]:
        """Another tokenizer's ids would give a wrong vector and no error. The frame tells them."""
        if asked.text.prompt or asked.text.prompt_name:
            raise InvalidRequestError("A prompt goes only before text, not token ids.", "prompt")
        adds, own = asked.add_special_tokens, self._encoder.single
        frame = own if adds else Frame()
        for index, given in enumerate(asked.inputs):
            field = f"{asked.field}[{index}]"
            if isinstance(given, str):
                raise InvalidRequestError(
                    f"{field} is text; expected token ids, as before it.", field
                )
            ids = list(given)
            framed = own.size <= len(ids) and own.size > 0
            framed &= (*ids[: len(own.before)], *ids[len(ids) - len(own.after) :]) == (
                *own.before,
                *own.after,
            )
            if adds is None and not framed:
                shape = ", ".join(map(str, [*own.before, "...", *own.after]))
                found = (
                    f"lack this model's special tokens, [{shape}]"
                    if own.size
                    else "cannot be checked, as this model puts no special tokens around a text"
                )
                raise InvalidRequestError(f"The token ids of {field} {found}. {_LANGCHAIN}", field)
            check_token_ids(field, ids, vocab_size)
            ends = (len(own.before), len(own.after)) if framed and not adds else (0, 0)
            kept = replace(fit, frame=frame.size).text(field, ids, *ends)
            yield Tokenized([*frame.before, *kept, *frame.after], len(kept) < len(ids))


def _has_ids(asked: Embed | Rerank) -> bool:
    return isinstance(asked, Embed) and not isinstance(asked.inputs[0], str)


def _checked(field: str, texts: Sequence[str | Sequence[int]]) -> list[str]:
    checked = []
    for index, text in enumerate(texts):
        name = f"{field}[{index}]"
        if not isinstance(text, str):
            raise InvalidRequestError(f"{name} is token ids; expected text, as before it.", name)
        check_text(name, text)
        checked.append(text)
    return checked
