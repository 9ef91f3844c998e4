"""The one decoder that every family maps onto, and the tensors that it is made of."""

from dataclasses import dataclass

from shardline.kernels.program import Heads

# Tensors go by their Hugging Face names, whatever file they come from.
EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

Shapes = dict[str, tuple[int, ...]]


def layer_tensor(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}"


@dataclass(frozen=True, eq=False)
class Architecture:
    family: str
    hidden: int
    mlp: int
    vocabulary: int
    max_context: int
    heads: Heads
    epsilon: float
    windows: tuple[int | None, ...]  # each layer's sliding window
    tied: bool = False  # the embedding is the output head too
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False

    @property
    def layer_count(self) -> int:
        return len(self.windows)

    def layer_shapes(self) -> Shapes:
        """The tensors of one layer, by the part of their name that follows its number."""
        queries, kv = self.heads.queries * self.heads.size, self.heads.kv * self.heads.size
        shapes: Shapes = {
            "input_layernorm.weight": (self.hidden,),
            "self_attn.q_proj.weight": (queries, self.hidden),
            "self_attn.k_proj.weight": (kv, self.hidden),
            "self_attn.v_proj.weight": (kv, self.hidden),
            "self_attn.o_proj.weight": (self.hidden, queries),
            "post_attention_layernorm.weight": (self.hidden,),
            "mlp.gate_proj.weight": (self.mlp, self.hidden),
            "mlp.up_proj.weight": (self.mlp, self.hidden),
            "mlp.down_proj.weight": (self.hidden, self.mlp),
        }
        for name in "qkv" * self.qkv_bias + "o" * self.output_bias:
            shapes[f"self_attn.{name}_proj.bias"] = shapes[f"self_attn.{name}_proj.weight"][:1]
        for name in "qk" * self.qk_norm:
            shapes[f"self_attn.{name}_norm.weight"] = (self.heads.size,)
        return shapes

    def shapes(self, layers: tuple[int, int] | None = None) -> Shapes:
        """Every tensor that a stage with these layers needs, in the order it uses them."""
        start, stop = layers or (0, self.layer_count)
        table, parts = (self.vocabulary, self.hidden), self.layer_shapes()
        shapes: Shapes = {EMBEDDING: table} if start == 0 else {}
        shapes |= {layer_tensor(i, part): shape for i in range(start, stop) for part, shape in parts.items()}
        if stop == self.layer_count:
            shapes |= {FINAL_NORM: (self.hidden,), EMBEDDING if self.tied else HEAD: table}
        return shapes
