"""The builder that an encoder's family gets."""

from collections.abc import Callable
from functools import partial
from typing import Self

from torch import Tensor

from headway.engine.models.builders.base import BaseBuilder
from headway.engine.models.encoders.encoder import EncoderEmbeddings
from headway.engine.models.pooler import Dense, load_dense
from headway.engine.models.spec import Family
from headway.engine.weights.loader import MatrixRef
from headway_kernels.backend import EncoderLayer, Matrix
from headway_kernels.encoder_layers import FullAttention, LayerNorm, Nonlinearity

NONLINEARITIES = {
    "gelu": Nonlinearity.GELU,
    "gelu_new": Nonlinearity.GELU_TANH,
    "gelu_pytorch_tanh": Nonlinearity.GELU_TANH,
    "relu": Nonlinearity.RELU,
    "silu": Nonlinearity.SILU,
    "swish": Nonlinearity.SILU,
}
ENCODER = Family(
    is_encoder=True,
    must_be_off=("is_decoder", "add_cross_attention"),
    only_values={"hidden_act": tuple(NONLINEARITIES), "position_embedding_type": ("absolute",)},
)


class EncoderBuilder(BaseBuilder):
    """Loads layers as BERT has them, under the names that its descendants share."""

    @property
    def classifies(self) -> bool:
        return self.spec.pooling is not None and self.spec.pooling.task == "classify"

    def base_model(self, name: str) -> Self:
        """The builder for the encoder itself. A checkpoint has that under `name` only if it was saved with a head."""
        model = self.at(name) if self.at(name).has("embeddings.word_embeddings") else self
        model.skip("pooler")
        return model

    def embeddings(self, *, segments: int = 0, padding_id: int | None = None) -> EncoderEmbeddings:
        own, size = self.at("embeddings"), self.spec.hidden_size
        return EncoderEmbeddings(
            self.backend,
            self._token_vectors(own.matrix("word_embeddings", self.spec.vocab_size, size)),
            own.table("position_embeddings", self.spec.config.max_position_embeddings, size),
            own.table("token_type_embeddings", segments, size) if segments else None,
            own.layer_norm("LayerNorm"),
            padding_id,
        )

    def encoder_layer(
        self, qkv: tuple[str, str, str], output: str, norm: str, distance_bias: Tensor | None = None
    ) -> EncoderLayer:
        """From the names of the attention's parts. Those of the MLP are the same in all families."""
        size, inner, heads = (
            self.spec.hidden_size,
            self.spec.config.intermediate_size,
            self.spec.config.num_attention_heads,
        )
        return EncoderLayer(
            qkv=self._projection(*qkv, outputs=size, inputs=size),
            attention=FullAttention(heads, size // heads, distance_bias=distance_bias),
            output=self._projection(output, outputs=size, inputs=size),
            attention_norm=self.layer_norm(norm),
            up=self._projection("intermediate.dense", outputs=inner, inputs=size),
            nonlinearity=NONLINEARITIES[self.spec.config.hidden_act],
            down=self._projection("output.dense", outputs=size, inputs=inner),
            mlp_norm=self.layer_norm("output.LayerNorm"),
        )

    def classifier(self, hidden: str, output: str) -> list[Dense]:
        """A hidden layer with a tanh, and then the labels' scores. It is empty unless the task is to classify."""
        if not self.classifies:
            return []
        size, labels = self.spec.hidden_size, self.spec.config.num_labels
        return [
            load_dense(self.weights, hidden, size, size, has_tanh=True),
            load_dense(self.weights, output, labels, size),
        ]

    def layer_norm(self, name: str) -> LayerNorm:
        is_from_tensorflow = f"{self.prefix}{name}.gamma" in self.weights
        parts = ("gamma", "beta") if is_from_tensorflow else ("weight", "bias")
        weight, bias = (self.vector(f"{name}.{each}", self.spec.hidden_size) for each in parts)
        return LayerNorm(weight, bias, self.spec.config.layer_norm_eps)

    def table(self, name: str, rows: int, size: int) -> Tensor:
        """A small one, in float32."""
        return self.weights.read(self.matrix(name, rows, size)).float().clone()  # a view would pin the file

    def _token_vectors(self, stored: MatrixRef) -> Callable[[Tensor], Tensor]:
        """Nothing multiplies by this table, so it is packed only to be quantised: packing scatters each row."""
        weights = self.weights
        if weights.bits < 16:
            return partial(self.backend.embed, table=weights.pack_finely(weights.take(stored)))
        table, dtype = weights.read(stored).clone(), weights.activation_dtype
        return lambda token_ids: table.index_select(0, token_ids).to(dtype)

    def _projection(self, *names: str, outputs: int, inputs: int) -> Matrix:
        matrices = [self.matrix(name, outputs, inputs) for name in names]
        return self.weights.load_for_encoder(*matrices, bias=self._bias_of(*matrices))
