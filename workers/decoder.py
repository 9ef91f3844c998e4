"""A run of a model's layers as an op program, and the memory that its weights take."""

from dataclasses import dataclass

import numpy as np

from shardline.config.engine import Weights
from shardline.config.errors import SetupError
from shardline.kernels.backend import Progress
from shardline.kernels.program import (
    Attend,
    Buffer,
    Embed,
    Gather,
    Norm,
    Op,
    Program,
    Project,
    Sample,
    Vector,
)
from shardline.kernels.quantize import quantized
from shardline.kernels.weights import Matrix
from shardline.workers.architecture import EMBEDDING, FINAL_NORM, HEAD, layer_tensor
from shardline.workers.checkpoints import Checkpoint


@dataclass(frozen=True)
class WeightSizes:
    """Bytes in memory. A stage that both embeds and samples a tied model holds the table once."""

    layers: tuple[int, ...]
    embedding: int
    head: int
    tied: bool

    def of(self, layers: tuple[int, int]) -> int:
        first, last = layers[0] == 0, layers[1] == len(self.layers)
        ends = first * self.embedding + (last and not (first and self.tied)) * self.head
        return sum(self.layers[slice(*layers)]) + ends


def weight_sizes(checkpoint: Checkpoint, weights: Weights) -> WeightSizes:
    """From the headers alone."""
    model = checkpoint.architecture

    def size(name: str) -> int:
        shape = checkpoint.tensors[name].shape
        return _matrix(checkpoint, name, weights).nbytes if len(shape) == 2 else shape[0] * 4

    parts = model.layer_shapes()
    layers = tuple(sum(size(layer_tensor(i, part)) for part in parts) for i in range(model.layer_count))
    return WeightSizes(layers, size(EMBEDDING), size(EMBEDDING if model.tied else HEAD), model.tied)


def build_program(
    checkpoint: Checkpoint, layers: tuple[int, int], weights: Weights, progress: Progress = lambda _: None
) -> Program:
    """Download what these layers need and read their vectors. Matrices are read when a back end asks."""
    model, (start, stop) = checkpoint.architecture, layers
    if not 0 <= start < stop <= model.layer_count:
        raise SetupError(
            f"layers [{start}, {stop}] are not a range within the model's [0, {model.layer_count}]"
        )
    checkpoint.fetch(layers, progress)
    hidden, embedding = Buffer("hidden", model.hidden), _matrix(checkpoint, EMBEDDING, weights)
    kept = Buffer("kept", model.hidden, "outputs")
    ops: list[Op] = [Embed(embedding, hidden)] if start == 0 else []
    for index in range(start, stop):
        layer = _Layer(checkpoint, weights, index)
        ops += layer.attention(hidden, index - start)
        # Past the model's last attention, only the rows that yield logits matter.
        ops += (
            layer.mlp(hidden) if index < model.layer_count - 1 else [Gather(hidden, kept), *layer.mlp(kept)]
        )
    if stop == model.layer_count:
        head = embedding if model.tied else _matrix(checkpoint, HEAD, weights)
        logits = Buffer("logits", model.vocabulary, "outputs")
        norm = Norm(checkpoint.tensors[FINAL_NORM].vector(), model.epsilon)
        ops += [Project(kept, (head,), logits, norm), Sample(logits)]
    return Program(tuple(ops), hidden, model.heads)


def _matrix(checkpoint: Checkpoint, name: str, weights: Weights) -> Matrix:
    matrix = checkpoint.tensors[name].matrix()
    if weights == "stored":
        return matrix
    # The embedding and the head lose the most at four bits.
    return quantized(matrix, "Q8_0" if name in (EMBEDDING, HEAD) else weights.upper())


@dataclass(frozen=True)
class _Layer:
    checkpoint: Checkpoint
    weights: Weights
    index: int

    def attention(self, hidden: Buffer, cache_layer: int) -> list[Op]:
        model = self.checkpoint.architecture
        heads = model.heads
        qkv = Buffer("qkv", (heads.queries + 2 * heads.kv) * heads.size)
        attended = Buffer("attended", heads.queries * heads.size)
        inputs, output = [f"self_attn.{name}_proj" for name in "qkv"], "self_attn.o_proj"
        norms = [self._norm(f"self_attn.{name}_norm") if model.qk_norm else None for name in "qk"]
        return [
            Project(hidden, self._matrices(*inputs), qkv, self._norm("input_layernorm"), self._bias(*inputs)),
            Attend(qkv, cache_layer, attended, norms[0], norms[1], model.windows[self.index]),
            Project(attended, self._matrices(output), hidden, bias=self._bias(output), accumulate=True),
        ]

    def mlp(self, stream: Buffer) -> list[Op]:
        gated = Buffer(f"{stream.name}_gated", self.checkpoint.architecture.mlp, stream.rows)
        norm = self._norm("post_attention_layernorm")
        return [
            Project(stream, self._matrices("mlp.gate_proj", "mlp.up_proj"), gated, norm, gated=True),
            Project(gated, self._matrices("mlp.down_proj"), stream, accumulate=True),
        ]

    def _matrices(self, *parts: str) -> tuple[Matrix, ...]:
        names = (layer_tensor(self.index, f"{part}.weight") for part in parts)
        return tuple(_matrix(self.checkpoint, name, self.weights) for name in names)

    def _norm(self, part: str) -> Norm:
        tensor = self.checkpoint.tensors[layer_tensor(self.index, f"{part}.weight")]
        return Norm(tensor.vector(), self.checkpoint.architecture.epsilon)

    def _bias(self, *parts: str) -> Vector | None:
        tensors = [self.checkpoint.tensors.get(layer_tensor(self.index, f"{part}.bias")) for part in parts]
        return np.concatenate([tensor.vector() for tensor in tensors if tensor]) if tensors[0] else None
