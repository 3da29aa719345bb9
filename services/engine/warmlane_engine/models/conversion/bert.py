"""BERT's layers, and the sentence-transformers on them: MiniLM, E5, BGE, GTE and similar models."""

from abc import ABC, abstractmethod
from typing import Any

from gguf import GGUFWriter

from warmlane_common.errors import quote
from warmlane_engine.models.conversion.architecture import Count, Positive, Sizes, Weight
from warmlane_engine.models.conversion.bert_tokens import BertTokens
from warmlane_engine.models.conversion.checkpoint import Checkpoint
from warmlane_engine.models.conversion.sentence_transformer import SentenceTransformer


class _Config(Sizes):
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False


class Bert(ABC):
    gguf_name = "bert"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read("config.json", _Config)
        self.vocabulary_size = config.vocab_size
        self.computed_tensors: dict[str, Any] = {}
        if config.hidden_act not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
            raise checkpoint.refusal(f"its activation is {quote(config.hidden_act)}, not gelu")
        if (positions := config.position_embedding_type) != "absolute":
            raise checkpoint.refusal(f"its positions are {quote(positions)}, not absolute")
        if config.is_decoder:
            raise checkpoint.refusal("it is a BERT that was made into a decoder")
        if config.hidden_size % config.num_attention_heads:
            raise checkpoint.damage("config.json", "has head counts or sizes that do not fit")

    @abstractmethod
    def tokens(self) -> BertTokens: ...

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        config.describe(writer, config.max_position_embeddings)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(config.type_vocab_size)

    def weights(self) -> list[Weight]:
        config, hidden = self._config, self._config.hidden_size
        weights = [
            # llama.cpp adds rows to activations, as it does a bias, only from float32.
            Weight(f"embeddings.{source}.weight", f"{target}.weight", (rows, hidden), float32=added)
            for source, target, rows, added in (
                ("word_embeddings", "token_embd", config.vocab_size, False),
                ("position_embeddings", "position_embd", config.max_position_embeddings, True),
                ("token_type_embeddings", "token_types", config.type_vocab_size, True),
            )
        ]
        weights += with_bias("embeddings.LayerNorm", "token_embd_norm", (hidden,))
        for layer in range(config.num_hidden_layers):
            for source, target, shape in (
                ("attention.self.query", "attn_q", (hidden, hidden)),
                ("attention.self.key", "attn_k", (hidden, hidden)),
                ("attention.self.value", "attn_v", (hidden, hidden)),
                ("attention.output.dense", "attn_output", (hidden, hidden)),
                ("attention.output.LayerNorm", "attn_output_norm", (hidden,)),
                ("intermediate.dense", "ffn_up", (config.intermediate_size, hidden)),
                ("output.dense", "ffn_down", (hidden, config.intermediate_size)),
                ("output.LayerNorm", "layer_output_norm", (hidden,)),
            ):
                source, target = f"encoder.layer.{layer}.{source}", f"blk.{layer}.{target}"
                weights += with_bias(source, target, shape)
        return weights


class SentenceBert(Bert):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._pipeline = SentenceTransformer(checkpoint, self._config.max_position_embeddings)

    def tokens(self) -> BertTokens:
        return BertTokens(self._checkpoint, self.vocabulary_size, self._pipeline.lowercases)

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        self._pipeline.describe(writer)

    def is_redundant(self, source: str) -> bool:
        return source.startswith("pooler.dense.")  # A sentence-transformer pools by itself.


def with_bias(source: str, target: str, shape: tuple[int, ...]) -> list[Weight]:
    return [
        Weight(f"{source}.weight", f"{target}.weight", shape),
        Weight(f"{source}.bias", f"{target}.bias", shape[:1]),
    ]
