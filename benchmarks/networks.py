"""Torch networks with seeded weights whose outputs vary and stay in float16's range.

The transformers are called below their mask helpers, which read values on the host and so can't be captured in a
CUDA graph. Each library is imported on use, because that takes seconds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def classifier(name: str, **options: object) -> nn.Module:
    import timm

    return timm.create_model(name, **options)


class MaskedEncoder(nn.Module):
    def __init__(self, embeddings: nn.Module, encoder: nn.Module) -> None:
        super().__init__()
        self.embeddings, self.encoder = embeddings, encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.embeddings(input_ids)
        bias = (1 - attention_mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        return self.encoder(x, attention_mask=bias)[0]


class SentenceEmbedding(nn.Module):
    """The normalised mean of the tokens, which is what sentence-transformers makes of MiniLM."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens, mask = self.encoder(input_ids, attention_mask), attention_mask[..., None].float()
        return functional.normalize((tokens * mask).sum(1) / mask.sum(1))


def bert(**config: int) -> nn.Module:
    from transformers import BertConfig, BertModel

    net = BertModel(BertConfig(**config), add_pooling_layer=False)
    return MaskedEncoder(net.embeddings, net.encoder)


def distilbert() -> nn.Module:
    from transformers import DistilBertConfig, DistilBertModel

    net = DistilBertModel(DistilBertConfig())
    return MaskedEncoder(net.embeddings, net.transformer)


class Gpt2Prefill(nn.Module):
    """A prompt in, the next token's logits out."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        self.net = GPT2Model(GPT2Config())

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.net.wte(input_ids) + self.net.wpe.weight[: input_ids.shape[1]]
        for block in self.net.h:
            x = block(x)
        return functional.linear(self.net.ln_f(x[:, -1]), self.net.wte.weight)


class WhisperEncoder(nn.Module):
    def __init__(self, frames: int) -> None:
        from transformers import WhisperConfig
        from transformers.models.whisper import modeling_whisper

        super().__init__()
        # The configuration's defaults are Whisper-tiny's.
        self.net = modeling_whisper.WhisperEncoder(WhisperConfig(max_source_positions=frames // 2))

    def forward(self, features: Tensor) -> Tensor:
        return self.net(features)[0]


def _convolve_twice(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    """Five levels of 32 to 512 channels, with transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]
        self.down = nn.ModuleList(map(_convolve_twice, [3, *widths], widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in widths[:0:-1])
        self.up = nn.ModuleList(_convolve_twice(width, width // 2) for width in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x, skip = enlarge(x), skips.pop()
            rows, columns = int(skip.shape[2]) % 2, int(skip.shape[3]) % 2
            x = block(torch.cat([skip, functional.pad(x, (0, columns, 0, rows)) if rows or columns else x], 1))
        return self.head(x)


@torch.no_grad()
def make_realistic(net: nn.Module, sample: list[Tensor]) -> nn.Module:
    """Fresh networks have zero biases, switched-off residual branches and heads whose scores tie."""
    for name, parameter in net.named_parameters():
        if parameter.ndim == 1 and name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1:
            parameter.uniform_(*((0.1, 0.3) if parameter.abs().max() < 1e-3 else (0.8, 1.2)))
    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d):
            layer.weight *= 0.6 * layer.weight[0].numel() ** -0.5 / layer.weight.std()
        elif isinstance(layer, nn.Embedding):
            layer.weight *= 0.2 / layer.weight.std()
    net.eval().requires_grad_(False)
    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        # Centred on its activation's bend, each layer would amplify rounding errors far more than a trained one does.
        norm.bias += norm.weight
        norm.train().momentum = 1.0
    if norms:
        net(*sample)
    return net.eval()
