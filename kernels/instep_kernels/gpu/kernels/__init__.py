"""A Triton kernel for each op, and the `Ops` that launch them."""
