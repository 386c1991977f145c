"""A model family in one file: attention and a mixture of experts in turn, built from the shared layers."""

from tunewright.models.registry import Family
from tunewright.plan.shapes import AttentionBlock, Block, MatrixShape, ModelShape, MoeBlock, MoeConfig

EPS = 1e-5


class ToyFamily(Family):
    def __init__(self, config):
        super().__init__(config)
        self.vocabulary, self.width, self.depth = config["vocab_size"], config["width"], config["layers"]
        self.attention = {"width": self.width, "heads": 4, "kv_heads": 2, "head_dim": 8}
        self.moe = MoeConfig(self.width, experts=5, top_k=2, inner=32, shared_inner=16)

    def open(self, folder, spec, device):
        # These import torch, which planning a job does not need.
        from tunewright.models.common.layers import Attention, Backbone, ResidualLayer
        from tunewright.models.common.model import PackedModel
        from tunewright.models.common.moe import Moe

        layers = []
        for _ in range(self.depth):
            layers.append(ResidualLayer("attention", Attention(**self.attention), self.width, EPS))
            layers.append(ResidualLayer("moe", Moe(self.moe), self.width, EPS))
        backbone = Backbone(self.vocabulary, self.width, layers, EPS)
        return PackedModel(self, backbone).open_weights(folder, spec, device)

    def shape(self, spec, stored, note):
        table = MatrixShape("weight", self.vocabulary, self.width, adapter="never")  # LoRA leaves it alone
        layers = (AttentionBlock.of(**self.attention), MoeBlock.of(self.moe)) * self.depth
        return ModelShape(
            first=(Block("embeddings", (table,)),),  # what comes before the layers
            layers=layers,
            last=(Block("head", (table,), small=self.width),),  # `small` counts the final norm
            # Each layer's name and then the head's, for `lora.targets` to match.
            paths=[[f"backbone.layers.{number}.mixer"] for number in range(len(layers))] + [["lm_head"]],
            width=self.width,
            vocabulary=self.vocabulary,
            stored=stored,  # the checkpoint's weight format
            can_offload=True,
        )
