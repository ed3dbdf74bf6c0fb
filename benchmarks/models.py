"""Transformers as people fine-tune them, with random weights. Each maker returns `(model, loss)`.

`model.gradient_checkpointing_enable()` is the peer: a hand-placed region on every layer.
"""

import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

LAYER = LlamaDecoderLayer


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.05)
        self.down = nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(self.drop(x)))


def llama(*, lora: bool = False, autocast: bool = False, vocabulary: int = 8192, tokens: int = 256):
    """With the default vocabulary the logits are the largest tensors, as in a real model."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=12,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).float().train()
    if lora:
        model.requires_grad_(False)
        for layer in model.model.layers:
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = (
                Adapted(attention.q_proj),
                Adapted(attention.v_proj),
            )
        model.float()
    ids = torch.randint(vocabulary, (2, tokens))

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(ids, labels=ids).loss

    return model, loss
