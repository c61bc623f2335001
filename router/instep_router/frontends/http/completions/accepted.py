"""Options of OpenAI, vLLM and llama-server that we lack, and accept where they change nothing."""

HARMLESS = frozenset(
    {
        # Labels, storage and billing.
        "metadata",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "user",
        # Caches, slots and drafts, which never change an answer.
        "backend_sampling",
        "cache_prompt",
        "id_slot",
        "n_cache_reuse",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "speculative.n_max",
        "speculative.n_min",
        "speculative.p_min",
        "speculative.type",
        "speculative.ngram_min_hits",
        "speculative.ngram_size_m",
        "speculative.ngram_size_n",
        "t_max_prompt_ms",
        # The pace of a stream, and diagnostics.
        "return_progress",
        "sse_ping_interval",
        "stream_interval",
        "timings_per_token",
        "verbose",
        # Settings of features that stay off: other samplers, beam search, and cutting the context.
        "adaptive_decay",
        "dry_allowed_length",
        "dry_base",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
        "dynatemp_exponent",
        "early_stopping",
        "length_penalty",
        "mirostat_eta",
        "mirostat_tau",
        "n_discard",
        "n_keep",
        "truncation_side",
        "xtc_threshold",
        # Every grammar engine is held to the same structure.
        "guided_decoding_backend",
        # vLLM reads these only on routes that we lack.
        "return_mm_kwargs",
        "return_token_offsets",
    }
)
"""Accepted with any value."""

NEUTRAL: dict[str, tuple[object, ...]] = {
    # OpenAI's.
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    # vLLM's.
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "include_reasoning": (True,),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "return_prompt_text": (False,),
    "return_tokens_as_token_ids": (False,),
    "routed_experts_prompt_start": (0,),
    "spaces_between_special_tokens": (True, False),  # We never add any.
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama-server's.
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_message": ("",),
    "reasoning_control": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (-1, 0),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
"""Accepted with one of these values, which ask for nothing."""
