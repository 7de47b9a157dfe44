"""Per-layer embeddings, as in Gemma 4's small models: each layer ends by adding a gated input of its own."""

from outrider.models.blocks.basic import Norm, project
from outrider.models.config import LayerSpec, ModelConfig
from outrider.models.ops import Activations, BatchMetadata, Kernels
from outrider.models.weights import Loader

LAYER_EMBEDDING_MODULE = "model.embed_tokens_per_layer"


class LayerInputs:
    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self._hidden_size, self._size = config.hidden_size, config.layer_input_size
        self._width = config.num_layers * self._size
        self._table = load.embedding(LAYER_EMBEDDING_MODULE, config.vocab_size, self._width)
        self._projection = load.linear({"model.per_layer_model_projection": self._width}, config.hidden_size)
        self._norm = Norm(config, load, "model.per_layer_projection_norm", self._size)

    def embed(self, ops: Kernels, batch: BatchMetadata, hidden: Activations) -> list[Activations]:
        """Returns the two terms of every layer's input, each as [tokens, num_layers * layer_input_size]."""
        looked_up = ops.scale(ops.all_gather(ops.embed(batch, self._table), self._width), self._size**0.5)
        return [ops.scale(project(ops, hidden, self._projection), self._hidden_size**-0.5), looked_up]

    def select(self, ops: Kernels, terms: list[Activations], layer: int) -> Activations:
        projected, looked_up = (ops.columns(term, layer * self._size, self._size) for term in terms)
        return ops.scale(ops.add_branches(self._norm(ops, projected), looked_up), 0.5**0.5)


class LayerInputBlock:
    def __init__(self, config: ModelConfig, spec: LayerSpec, load: Loader, prefix: str) -> None:
        width, size = config.hidden_size, config.layer_input_size
        self._activation = spec.activation
        self._gate = load.linear({f"{prefix}.per_layer_input_gate": size}, width)
        self._output = load.linear({f"{prefix}.per_layer_projection": width}, size)
        self._norm = Norm(config, load, f"{prefix}.post_per_layer_input_norm")

    def __call__(self, ops: Kernels, hidden: Activations, layer_input: Activations) -> Activations:
        gated = ops.gated(ops.concat(project(ops, hidden, self._gate), layer_input), self._activation)
        return self._norm(ops, project(ops, gated, self._output))
