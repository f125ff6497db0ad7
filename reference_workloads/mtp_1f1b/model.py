"""The model's mathematics, cut at the all-to-alls. Nothing here knows about streams.

Activations are [tokens, hidden], with a micro-batch's sequences one after another.
"""

import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reference_workloads.mtp_1f1b.linear import Linear
from reference_workloads.mtp_1f1b.settings import Placement, Settings

_ROTARY_BASE = 10_000


@dataclass(frozen=True)
class MicroBatch:
    """Three [batch, sequence] tensors."""

    tokens: Tensor
    labels: Tensor
    loss_mask: Tensor


class Attention(nn.Module):
    """Causal self-attention with rotary positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.qkv = Linear(settings.hidden, 3 * settings.hidden, settings.delay_wgrad)
        self.proj = Linear(settings.hidden, settings.hidden, settings.delay_wgrad)
        self.half_head = settings.hidden // settings.heads // 2
        self.shape = (settings.batch, settings.sequence, 3, settings.heads, 2 * self.half_head)
        frequencies = _ROTARY_BASE ** -(torch.arange(self.half_head) / self.half_head)
        angles = torch.outer(torch.arange(settings.sequence), frequencies)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], dim=1))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], dim=1))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).view(self.shape).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(
            self._rotate(query), self._rotate(key), value, is_causal=True
        )
        outputs: Tensor = self.proj(mixed.transpose(1, 2).reshape(hidden.shape))
        return outputs

    def _rotate(self, heads: Tensor) -> Tensor:
        return heads * self.cos + heads.roll(self.half_head, dims=-1) * self.sin


class Expert(nn.Module):
    """A two-layer perceptron."""

    def __init__(self, settings: Settings, inner: int) -> None:
        super().__init__()
        self.fc1 = Linear(settings.hidden, inner, settings.delay_wgrad)
        self.fc2 = Linear(inner, settings.hidden, settings.delay_wgrad)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs: Tensor = self.fc2(F.gelu(self.fc1(tokens)))
        return outputs


class MoeLayer(nn.Module):
    """Attention, then a shared expert and routed experts, of which this rank holds `experts`."""

    def __init__(self, settings: Settings, experts: range, *, ends_decoder: bool = False) -> None:
        super().__init__()
        self.top_k = settings.top_k
        self.attention_norm = nn.LayerNorm(settings.hidden)
        self.attention = Attention(settings)
        self.moe_norm = nn.LayerNorm(settings.hidden)
        self.shared = Expert(settings, settings.shared_hidden)
        self.router = nn.Linear(settings.hidden, settings.experts, bias=False)
        self.experts = nn.ModuleDict(
            {str(number): Expert(settings, settings.expert_hidden) for number in experts}
        )
        self.decoder_norm = nn.LayerNorm(settings.hidden) if ends_decoder else nn.Identity()

    def attend_and_route(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Residual, shared output, tokens and probabilities by expert, their order, counts."""
        residual = hidden + self.attention(self.attention_norm(hidden))
        normed = self.moe_norm(residual)
        probabilities, choices = self.router(normed).softmax(dim=1).topk(self.top_k)
        choices, order = choices.flatten().sort(stable=True)
        # bincount would make the host wait for the device.
        counts = choices.new_zeros(self.router.out_features)
        counts.index_add_(0, choices, torch.ones_like(choices))
        tokens = normed.index_select(0, order // self.top_k)
        probabilities = probabilities.view(-1, 1).index_select(0, order)
        return residual, self.shared(normed), tokens, probabilities, order, counts

    def run_experts(self, tokens: Tensor, probabilities: Tensor, rows: list[list[int]]) -> Tensor:
        """`tokens` holds `rows[r][e]` rows from rank r for local expert e, rank after rank."""
        blocks = list(tokens.split([count for sent in rows for count in sent]))
        for number, expert in enumerate(self.experts.values()):
            own = slice(number, None, len(self.experts))
            blocks[own] = expert(torch.cat(blocks[own])).split([sent[number] for sent in rows])
        return torch.cat(blocks) * probabilities

    def combine(self, tokens: Tensor, order: Tensor, shared: Tensor, residual: Tensor) -> Tensor:
        """Undo the sort, and add each token's expert outputs to its residual."""
        routed = torch.empty_like(tokens).index_copy_(0, order, tokens)
        routed = routed.view(len(residual), self.top_k, -1).sum(dim=1)
        hidden: Tensor = self.decoder_norm(routed + shared + residual)
        return hidden


class MtpLayer(MoeLayer):
    """Predicts the token after next from the decoder's output and the next token's embedding."""

    def __init__(self, settings: Settings, experts: range) -> None:
        super().__init__(settings, experts)
        self.enorm = nn.LayerNorm(settings.hidden)
        self.hnorm = nn.LayerNorm(settings.hidden)
        self.eh_proj = Linear(2 * settings.hidden, settings.hidden, settings.delay_wgrad)
        self.final_norm = nn.LayerNorm(settings.hidden)

    def merge(self, embedded: Tensor, decoded: Tensor) -> Tensor:
        hidden: Tensor = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(decoded)], dim=1))
        return hidden

    def post_process(self, decoded: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([decoded, self.final_norm(hidden)])


class Model(nn.Module):
    """One rank's part. Parameters are named, and start, as they would in the whole model."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.settings = settings = placement.settings
        self.layers = nn.ModuleDict()
        for chunk in range(settings.virtual_stages):
            for number in placement.layers(chunk):
                self.layers[str(number)] = (
                    MtpLayer(settings, placement.experts)
                    if number == settings.layers
                    else MoeLayer(
                        settings, placement.experts, ends_decoder=number == settings.layers - 1
                    )
                )
        is_last = placement.stage == settings.pipeline_stages - 1
        # The last stage keeps a copy of the embedding for the MTP layer.
        self.has_embedding = placement.stage == 0 or is_last
        if self.has_embedding:
            self.embedding = nn.Embedding(settings.vocabulary, settings.hidden)
        if is_last:
            self.output = Linear(settings.hidden, settings.vocabulary, delay_wgrad=False)
        self._initialise()
        self.to(getattr(torch, settings.dtype))

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(tokens.flatten())
        return embedded

    def losses(self, both: Tensor, batch: MicroBatch) -> Tensor:
        """The main and the MTP loss, from the decoder's output followed by the MTP layer's."""
        labels = torch.cat([batch.labels, shift_left(batch.labels)]).flatten()
        mask = torch.cat([batch.loss_mask, shift_left(batch.loss_mask)]).view(2, -1)
        errors = F.cross_entropy(self.output(both).float(), labels, reduction="none")
        return (errors.view(2, -1) * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
                spread = 1.0 if name == "embedding.weight" else weight.shape[1] ** -0.5
                weight.normal_(std=spread, generator=generator)


def shift_left(sequences: Tensor) -> Tensor:
    """Each position takes the next one's value, and the last takes zero."""
    return F.pad(sequences[:, 1:], (0, 1))
