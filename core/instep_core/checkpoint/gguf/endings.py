"""Tokens that llama.cpp recognises by their spelling, since a file names only one end token."""

ENDINGS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
    | {"<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<｜end▁of▁sentence｜>"}
    | {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["}
)

ROLE_SPELLINGS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
"""Infilling tokens that end an answer, for files that do not name them."""


def ending_spellings(tokens: set[str], added: set[str]) -> set[str]:
    """Which of a vocabulary's `tokens` end an answer. `added` are those matched whole."""
    found = tokens & ENDINGS
    # An HTML tag in Qwen's vocabulary and in Gemma 4's, whatever type Gemma's file gives it.
    if "</s>" in added and "<|tool_response>" not in tokens:
        found.add("</s>")
    # In the Harmony format it ends one message of an answer, and more follow.
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")
    return found
