"""Medusa's parallel heads. From the target's last hidden state at position i, head j predicts token i + j + 2."""

from outrider.kernels.backend import CompiledForward
from outrider.models.blocks.basic import project
from outrider.models.config import SILU
from outrider.models.kv_cache import HiddenStateCache
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.weights import Loader
from outrider.speculative.heads.checkpoint import HeadWeights
from outrider.speculative.heads.config import HeadConfig
from outrider.speculative.heads.runner import HeadRunner, OutputLayer


class MedusaNetwork:
    def __init__(self, head: HeadConfig, load: Loader) -> None:
        width, inner_size = head.model.hidden_size, head.layer.intermediate_size
        self._output = OutputLayer(head, load)
        self._mlps = [
            (
                load.linear({f"heads.{index}.{name}_proj": inner_size for name in ("gate", "up")}, width),
                load.linear({f"heads.{index}.down_proj": width}, inner_size),
            )
            for index in range(head.num_parallel)
        ]

    def forward(self, ops: Kernels, target_states: HiddenStateCache, batch: BatchMetadata) -> Activations:
        """Returns [tokens that need logits, heads * draft_vocab_size]."""
        hidden = ops.select_logit_rows(batch, ops.gather_hidden(batch, target_states))
        updates = (project(ops, ops.gated(project(ops, hidden, gate_up), SILU), down) for gate_up, down in self._mlps)
        return self._output.forward(ops, *(ops.add(hidden, update) for update in updates))


class MedusaRunner(HeadRunner):
    """A batch's tokens are slots of the target's cache. A row of its logits holds every head's, side by side."""

    def _build(self, weights: HeadWeights, load: Loader) -> CompiledForward:
        return self._compile(MedusaNetwork(weights.head, load).forward, self._aux_states[0])
