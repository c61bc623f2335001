"""What a stand-in for a GPU must do with a draw whose last item is still being picked."""

from dataclasses import replace

from instep_kernels.noise import MASK, item_hash


def with_pending_token(draw, last_picks):
    if draw.pending is None:
        return draw
    pick, position = draw.pending
    term = item_hash(position, max(last_picks[pick].token, 0))
    return replace(draw, noise_key=(draw.noise_key + term) & MASK, pending=None)
