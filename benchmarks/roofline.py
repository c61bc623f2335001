"""Each workload's limit: its speed if only the machine's bandwidth or its peak held it back."""

from dataclasses import dataclass

from benchmarks.machine import Machine
from benchmarks.workloads import Workload
from instep_core.checkpoint.model_files import resolve_model

# Every layer of these has attention and one gated MLP, which is what the formulas count.
_DENSE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "phi3")
_Q8_0_BYTES = 34 / 32
_CACHED_VALUE_BYTES = 2
# A vector holds four times as many bytes as floats.
_FLOAT_COST = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """What a model costs. The widths are summed over its layers."""

    layer_weights: int
    head_weights: int
    weight_bytes: int
    """Of those two, which every step reads. It reads only a few rows of the input embeddings."""
    query_width: int
    key_width: int


def read_shape(model: str, quantize: str | None) -> Shape | None:
    """Of the model as instep serves it. None if the formulas do not describe it."""
    files = resolve_model(model, weights=False)
    config = files.config
    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    if config.get("model_type") not in _DENSE_FAMILIES or slides or "quantization_config" in config:
        return None
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, (config.get("num_key_value_heads") or heads) * head_size
    layer_weights = layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    head_weights = hidden * config["vocab_size"]
    if files.gguf:
        sizes = {name: tensor.size for name, tensor in files.gguf.tensors.items()}
        unread = sizes["token_embd.weight"] if "output.weight" in sizes else 0
        weight_bytes = sum(sizes.values()) - unread
    else:
        stored = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
        weight_bytes = round((layer_weights + head_weights) * (_Q8_0_BYTES if quantize else stored))
    return Shape(
        layer_weights=layer_weights,
        head_weights=head_weights,
        weight_bytes=weight_bytes,
        query_width=layers * queries,
        key_width=layers * keys,
    )


def limit(workload: Workload, shape: Shape, machine: Machine) -> float | None:
    """In tokens a second. None if the lengths are not fixed, or the machine was not measured."""
    bandwidth, peak = machine.bytes_per_second, machine.operations_per_second
    if workload.questions or workload.intruder_tokens or not (bandwidth and peak):
        return None
    in_floats = shape.weight_bytes >= 2 * (shape.layer_weights + shape.head_weights)

    def step(streams: int, shared: int, known: int, new: int) -> float:
        """Seconds for each stream to add `new` tokens to `shared` and `known` of its own."""
        cached_values = 2 * shape.key_width * (shared + streams * (known + new))
        read = shape.weight_bytes + _CACHED_VALUE_BYTES * cached_values
        products = 2 * (new * shape.layer_weights + shape.head_weights)
        attention = 4 * shape.query_width * new * (shared + known + (new + 1) / 2)
        operations = products * (_FLOAT_COST if in_floats else 1) + attention * _FLOAT_COST
        return max(read / bandwidth, streams * operations / peak)

    streams, shared, new = workload.streams, workload.shared_tokens, workload.new_tokens
    seconds = step(1, 0, 0, shared) if shared else 0.0
    for turn in range(workload.turns):
        known = turn * (new + workload.output_tokens)
        seconds += step(streams, shared, known, new)
        # The prompt's step gave the first token.
        for made in range(workload.output_tokens - 1):
            seconds += step(streams, shared, known + new + made, 1)
    counted = new if workload.counts_input else workload.output_tokens
    return streams * workload.turns * counted / seconds
