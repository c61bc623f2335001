"""One compiled chat template, with what was learned about it and the repairs that it needs."""

import re
from dataclasses import replace

from instep_core.checkpoint.model_folder import one_line
from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.prompts.chat.capabilities import TemplateCapabilities, detect_capabilities
from instep_router.prompts.chat.formats.derive import derive_format
from instep_router.prompts.chat.formats.description import CallFormat
from instep_router.prompts.chat.formats.known import GENERIC, asked_calls
from instep_router.prompts.chat.formats.samples import Samples
from instep_router.prompts.chat.formats.writing import AFTER_RESULTS, write_calls
from instep_router.prompts.chat.jinja import compile_template
from instep_router.prompts.chat.probe import Fields, Probe, text_part
from instep_router.prompts.chat.spellings import SpecialSpellings

_GEMMA_END, _GEMMA_MODEL = "<turn|>\n", "<|turn>model\n"
_GEMMA_UNOPENED_TURN = re.compile(rf"(?<={re.escape(_GEMMA_END)})(?!<\|turn>|\Z)")


class CompiledTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._render, strings, attributes = compile_template(source)
        self._named_tokens = tokenizer.named_tokens
        self.names = frozenset(strings | attributes)
        """Every key that it could read."""
        self.markers = tokenizer.markers(source)
        tokenizer.prepare_literal(self.markers)
        self.spellings = SpecialSpellings(self.markers, strings)
        self._gemma_turns = "<|turn>model" in source and "<turn|>" in source
        self._written_calls: CallFormat | None = None
        """The format in which we write earlier calls into the content, if the template does not."""
        if Probe(self.run, with_tools=True).arguments is None:
            self._written_calls = asked_calls(source)
        self.capabilities = self._detect(with_tools=False)
        self.capabilities_with_tools = self._detect(with_tools=True)
        end_tokens = [tokenizer.decode([t], skip_special=False) for t in tokenizer.end_token_ids]
        samples = Samples(
            Probe(self.run, with_tools=True),
            self.capabilities_with_tools.reasoning_key,
            [text for text in end_tokens if text.strip()],
        )
        self.reply_format = derive_format(source, samples, self._written_calls)

    def _detect(self, *, with_tools: bool) -> TemplateCapabilities:
        found = detect_capabilities(self.run, with_tools=with_tools)
        if self._written_calls != GENERIC:
            return found
        # Such a template may print the role `tool`, but its model has never seen that.
        return replace(found, results=None, user_after_result=True, after_results=AFTER_RESULTS)

    def run(self, variables: Fields) -> str:
        variables = {"documents": None, **self._named_tokens, **variables}
        try:
            if form := self._written_calls:
                variables["messages"] = [
                    _with_calls_written(m, form) for m in variables["messages"]
                ]
            text = self._render(variables)
        except InvalidRequestError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InvalidRequestError(
                f"The model's chat template cannot render these messages: {one_line(error)}.",
                "messages",
            ) from error
        if self._gemma_turns:
            return _with_turns_opened(text, variables["add_generation_prompt"])
        return text


def _with_calls_written(fields: Fields, form: CallFormat) -> Fields:
    if "tool_calls" not in fields:
        return fields
    others = dict(fields)
    content, written = others["content"], write_calls(form, others.pop("tool_calls"))
    if isinstance(content, list):
        return others | {"content": [*content, text_part(written)]}
    gap = "\n" if content and form.syntax == "json" else ""
    return others | {"content": content + gap + written}


def _with_turns_opened(text: str, add_generation_prompt: bool) -> str:
    """Gemma 4 closes a turn that has both text and calls, but goes on as if it were open."""
    text = _GEMMA_UNOPENED_TURN.sub(_GEMMA_MODEL, text)
    return text + _GEMMA_MODEL if add_generation_prompt and text.endswith(_GEMMA_END) else text
