"""Records the logits behind a drafter's guesses, which no answer shows."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from instep_workers.speculation.drafter import NEVER, DraftSampler
from tests.support.engines import GREEDY, fresh_engine

# The bias gets some random guesses accepted, so that later steps start from checked drafts.
BIASED = replace(GREEDY, max_tokens=14, logit_bias=((5, 9.0), (6, 9.0)))
_MTP_NAMES = {
    "mtp.layers.0.": "mtp_block.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": "post_norm.",
}


def mtp_tensors(folder):
    """The tensors of a saved model's MTP layer, under the names of transformers' `MtpLayer`."""
    return {
        name.replace(ours, theirs): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        for ours, theirs in _MTP_NAMES.items()
        if name.startswith(ours)
    }


@dataclass
class Proposal:
    items: list
    """The sequence, ending in this step's earlier guesses."""
    depth: int
    """How many of those there are."""
    logits: torch.Tensor
    """By the target's ids, with minus infinity for tokens that the drafter cannot name."""
    token: int

    @property
    def known(self):
        """How many items the target has computed."""
        return len(self.items) - self.depth - 1

    @property
    def bits(self):
        return self.items, self.depth, self.logits.numpy().tobytes()


def drafting_engine(target, draft, **settings):
    return fresh_engine(target, draft=draft, draft_tokens=3, **settings)


def record(driver, prompt, sampling=BIASED, **fields):
    """The answer, and every guess on the way to it."""
    proposals, sample = [], DraftSampler.__call__

    def recording(self, logits, sequences):
        guesses = sample(self, logits, sequences)
        for row, sequence, guess in zip(
            self.in_target_ids(logits), sequences, guesses, strict=True
        ):
            if sequence.job.prompt == tuple(prompt):
                row, table = row.masked_fill(row == NEVER, -torch.inf), sequence.table
                proposals.append(Proposal(list(table.items), table.drafted, row, guess.token))
        return guesses

    with patch.object(DraftSampler, "__call__", recording):
        answer = driver.generate(prompt, sampling, **fields)
    assert {proposal.depth for proposal in proposals} == {0, 1, 2}
    assert driver.engine.load().drafter_failures_total == 0
    return answer, proposals


def assert_agree(proposals, reference, tolerance=1e-3):
    """`reference` gives the logits for a proposal."""
    for proposal in proposals:
        with torch.no_grad():
            expected = reference(proposal).clone()
        torch.testing.assert_close(proposal.logits, expected, atol=tolerance, rtol=0)
        for token, bias in BIASED.logit_bias:
            expected[token] += bias
        assert proposal.token == expected.argmax()
