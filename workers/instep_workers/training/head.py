"""An Eagle3 head in torch, which drafts from every place in an answer at once."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from instep_workers.training.examples import Example

EPSILON = 1e-6
ROPE_THETA = 100_000.0


class TrainableHead(nn.Module):
    """An Eagle3 draft head as a torch module, for training."""

    feature_scales: Tensor
    """Evens out the target's columns, a few of which are far larger than the rest."""
    vocabulary: Tensor
    """The target's id for each logit, ascending."""
    output: Tensor
    """Taken from the target and never trained, so that rare tokens keep their meaning."""

    def __init__(self, hidden: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.head_size = math.gcd(hidden, 64)
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.input_layernorm = nn.RMSNorm(hidden, EPSILON)
        self.hidden_norm = nn.RMSNorm(hidden, EPSILON)
        # Heads are not grouped: values are the only way in for the newest token.
        self.q_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.k_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.v_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPSILON)
        self.gate_proj = nn.Linear(hidden, 2 * hidden, bias=False)
        self.up_proj = nn.Linear(hidden, 2 * hidden, bias=False)
        self.down_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.norm = nn.RMSNorm(hidden, EPSILON)
        self.register_buffer("feature_scales", torch.ones(3 * hidden))
        self.register_buffer("vocabulary", torch.arange(draft_vocab_size))
        self.register_buffer("output", torch.zeros(draft_vocab_size, hidden))

    @torch.no_grad()
    def initialize(self, examples: Sequence[Example], vocabulary: Tensor, output: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        for matrix in self.parameters():
            if matrix.ndim == 2:
                matrix.normal_(std=matrix.shape[1] ** -0.5, generator=generator)
        self.down_proj.weight.zero_()
        # With keys equal to queries a slot attends to itself, and so sees its token from the start.
        inward = len(self.q_proj.weight) // self.head_size * 2 // 3 * self.head_size
        self.k_proj.weight[:inward] = self.q_proj.weight[:inward]

        # Prompts are left out, since their first position is an outlier in every column.
        squares = [e.features[-e.chains :].float().square().mean(0) for e in examples]
        self.feature_scales.copy_((torch.stack(squares).mean(0) + EPSILON).rsqrt())
        self.vocabulary.copy_(vocabulary)
        centred = output - output.mean(0)
        self.output.copy_(centred * 1.5 / centred.norm(dim=1).mean())

    def unroll(self, batch: Sequence[Example], embeddings: Tensor, depth: int) -> Iterator[Tensor]:
        """For each draft position, what `output` turns into logits: a row for each chain.

        As in serving, a chain sees the target's features up to its slot, and then only its own
        outputs. It is fed the answer's tokens, as if each of its drafts had been right.
        """
        lengths = [len(example.features) for example in batch]
        slots = torch.cat([torch.arange(length) for length in lengths])
        starts = torch.cat([_is_start(example) for example in batch]).nonzero()[:, 0]
        tokens = torch.cat([example.tokens[1:] for example in batch])
        features = torch.cat([example.features for example in batch])

        residual, inputs = self._inputs(self.fc(features * self.feature_scales), embeddings[tokens])
        keys = self._rotate(self._heads(self.k_proj(inputs)), slots).split(lengths, 1)
        values = self._heads(self.v_proj(inputs)).split(lengths, 1)
        residual, inputs, slots = residual[starts], inputs[starts], slots[starts]
        own: list[tuple[Tensor, Tensor]] = []
        for step in range(depth):
            if step:
                # A chain that runs off its answer's end reads some other token, and is not scored.
                following = tokens[(starts + step).clamp(max=len(tokens) - 1)]
                residual, inputs = self._inputs(residual, embeddings[following])
                key = self._rotate(self._heads(self.k_proj(inputs)), slots + step)
                own.append((key, self._heads(self.v_proj(inputs))))
            queries = self._rotate(self._heads(self.q_proj(inputs)), slots + step)
            attended = _attend(batch, queries * self.head_size**-0.5, keys, values, own)
            residual = residual + self.o_proj(attended.transpose(0, 1).flatten(1))
            x = self.post_attention_layernorm(residual)
            residual = residual + self.down_proj(
                functional.silu(self.gate_proj(x)) * self.up_proj(x)
            )
            yield self.norm(residual)

    def _inputs(self, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.hidden_norm(state.float())
        return residual, torch.cat([self.input_layernorm(embedded.float()), residual], 1)

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self.head_size).transpose(0, 1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.head_size, 2) / self.head_size
        angles = positions[:, None] * ROPE_THETA**-exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _is_start(example: Example) -> Tensor:
    slots = torch.arange(len(example.features))
    return (slots >= example.first_slot) & (slots < example.first_slot + example.chains)


def _attend(
    batch: Sequence[Example],
    queries: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    own: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    """`keys` and `values` are each example's slots; `own` has each chain's later steps."""
    counts = [example.chains for example in batch]
    own_scores = [(queries * key).sum(-1, keepdim=True).split(counts, 1) for key, _ in own]
    results, own_weights = [], []
    for index, (example, asking) in enumerate(zip(batch, queries.split(counts, 1), strict=True)):
        slots = len(example.features)
        future = torch.full((example.chains, slots), -math.inf, dtype=asking.dtype)
        scores = asking @ keys[index].mT + future.triu(example.first_slot + 1)
        weights = torch.cat([scores, *(step[index] for step in own_scores)], -1).softmax(-1)
        results.append(weights[..., :slots] @ values[index])
        own_weights.append(weights[..., slots:])
    result, weights = torch.cat(results, 1), torch.cat(own_weights, 1)
    for step, (_, value) in enumerate(own):
        result = result + weights[..., step, None] * value
    return result
