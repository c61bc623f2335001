"""SmolLM3: a Llama in which some layers have no positions."""

from collections.abc import Sequence

from instep_workers.checkpoint.gguf_names import TensorNames
from instep_workers.layers.decoder import Layer
from instep_workers.models.llama_like import Windowed


class SmolLm3(Windowed):
    """SmolLM3's builder."""

    def positions(self, index: int) -> Sequence[Layer]:
        # Its name notwithstanding, the list has 1 for a layer that rotates.
        return [self.rotary] if self.config.no_rope_layers[index] else []


GGUF_NAMES = TensorNames(paired_rows=True)
