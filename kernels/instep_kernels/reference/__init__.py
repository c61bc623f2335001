"""The back end in plain torch that says what each op means. It is not batch-invariant."""
