"""One compiled chat template, with what was learned about it and the repairs that it needs."""

import re

from instep_core.checkpoint.model_folder import one_line
from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.prompts.chat.capabilities import Fields, detect_capabilities
from instep_router.prompts.chat.jinja import compile_template
from instep_router.prompts.chat.spellings import SpecialSpellings
from instep_router.types.messages import python_calls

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
        # Some of LFM2's templates expect earlier calls to be written out in the content.
        self._calls_in_content = "List of tools: " in source and "tool_calls" not in source
        self._gemma_turns = "<|turn>model" in source and "<turn|>" in source
        self.capabilities = detect_capabilities(self.run, with_tools=False)
        self.capabilities_with_tools = detect_capabilities(self.run, with_tools=True)

    def run(self, variables: Fields) -> str:
        variables = {"documents": None, **self._named_tokens, **variables}
        try:
            if self._calls_in_content:
                variables["messages"] = list(map(_with_calls_written, variables["messages"]))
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


def _with_calls_written(fields: Fields) -> Fields:
    if "tool_calls" not in fields:
        return fields
    return fields | {"content": fields["content"] + python_calls(fields["tool_calls"])}


def _with_turns_opened(text: str, add_generation_prompt: bool) -> str:
    """Gemma 4 closes a turn that has both text and calls, but goes on as if it were open."""
    text = _GEMMA_UNOPENED_TURN.sub(_GEMMA_MODEL, text)
    return text + _GEMMA_MODEL if add_generation_prompt and text.endswith(_GEMMA_END) else text
