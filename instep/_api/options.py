"""The options of every call that generates. None, like leaving one out, takes the default.

These types are for editors and type checkers. `instep_core.sampling.Sampling` has the ranges.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class UnseededOptions(TypedDict, total=False):
    """Every `Options` but `seed`, of which a batch may have one for each request."""

    model: str | None
    """One of a server's models, or an adapter. By default its first, or a context's own."""
    max_tokens: int | None
    """By default the rest of the context in a chat, 128 in an infill, and otherwise 16.

    -1 is the rest of the context."""
    min_tokens: int | None
    """No end token or stop ends the answer before it has this many tokens."""
    thinking_budget: int | None
    """The most tokens of reasoning. It is then closed by force, and the answer follows."""
    temperature: float | None
    """Zero always takes the likeliest token."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    n: int | None
    """How many choices to give."""
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    bad_words: Sequence[str] | None
    """Words whose usual tokens the answer may not have."""
    add_special_tokens: bool | None
    """Whether the tokenizer adds tokens such as BOS. By default it does to text, not to chats."""
    skip_special_tokens: bool | None
    """Whether the answer's text leaves special tokens out. True by default."""
    logprobs: int | None
    """Scores each token, and this many alternatives."""
    echo: bool | None
    """Gives the prompt back in `Choice.prompt`, scored if `logprobs` is set."""
    prompt_logprobs: int | None
    """Scores the prompt's tokens in `Choice.prompt`, with this many alternatives."""
    cache_salt: str | None
    """Requests share cached prefixes only if their salts are equal."""
    priority: int | None
    """From -100 to 100, and 0 by default. Lower runs sooner."""
    system_fingerprint: str | None
    """Only a worker with this fingerprint may answer. With none, `ConflictError` is raised."""

    json_object: bool | None
    """The answer is any JSON object. Set at most one of this and the next four."""
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    """The answer is one of these texts."""
    grammar: str | None
    """In Lark or GBNF."""


class Options(UnseededOptions, total=False):
    """How an answer is chosen, ended and reported. Defaults come from the model's own config."""

    seed: int | None
    """Without one, a random seed is used, and the reply carries it."""


class TemplateOptions(TypedDict, total=False):
    """What the chat template gets beside the messages."""

    tools: Sequence[Mapping[str, Any]] | None
    """As in OpenAI's API: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    tool_choice: str | Mapping[str, Any] | None
    """`auto`, `none`, `required`, or `{"type": "function", "function": {"name": ...}}`.

    OpenAI's `{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}` too."""
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    """Whether the assistant's turn is opened after the last message. True by default."""
    continue_final_message: bool | None
    """The answer goes on from the last message, and opens no new turn."""
    reasoning_effort: str | None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`."""


class ChatOptions(Options, TemplateOptions, total=False):
    """Every `Options`, and tools and the template's settings."""


class UnseededChatOptions(UnseededOptions, TemplateOptions, total=False):
    """Every `ChatOptions` but `seed`."""


class PoolingOptions(TypedDict, total=False):
    """What `embed` and `rerank` share."""

    model: str | None
    """One of a server's models. By default its first."""
    prompt: str | None
    """Goes before each text, or before the query, in place of the model's default prompt."""
    prompt_name: str | None
    """The same, by the name of one of the model's own prompts, such as `query`."""
    truncate: bool | Literal["end", "start"] | None
    """Cuts a text that is too long, which is otherwise refused. True cuts its end."""
    max_tokens: int | None
    """A limit on each text below the model's."""
    priority: int | None
    system_fingerprint: str | None
    """Only workers with this fingerprint may answer, so new vectors match stored ones."""


class EmbedOptions(PoolingOptions, total=False):
    dimensions: int | None
    """Keeps this many leading values, and normalizes again if the model does."""
    normalize: bool | None
    """Scales each vector to length one, even if the model does not."""
    add_special_tokens: bool | None
    """By default they are added to text, and token ids must have them."""


class RerankOptions(PoolingOptions, total=False):
    top_n: int | None
    """How many of the best to return. By default all."""
    sigmoid: bool | None
    """Whether scores lie between 0 and 1, or are logits. By default the model's files decide."""
