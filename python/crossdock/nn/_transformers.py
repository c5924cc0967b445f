"""Expert parallelism for the MoE models of Hugging Face transformers, 5 or newer."""

import types
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from crossdock.nn._shard import Shard, compute_dtype, exclude_experts, grouped_product

# What the library's @use_experts_implementation gives a module of experts.
TRAITS = ("has_gate", "has_bias", "is_transposed", "down_proj")


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    shard, dtype = self.expert_shard, compute_dtype(self.down_proj)
    routed = shard.ep.dispatch(hidden_states.to(dtype), top_k_index, top_k_weights)

    def project(rows: Tensor, name: str) -> Tensor:
        weights = shard.weight(getattr(self, name), dtype)
        rows = grouped_product(rows, weights if self.is_transposed else weights.mT, routed.offsets)
        if not self.has_bias:
            return rows
        biases: Tensor = shard.weight(getattr(self, f"{name}_bias"), dtype)
        return rows + biases.repeat_interleave(routed.counts, 0, output_size=rows.shape[0])

    inner = (
        self._apply_gate(project(routed.x, "gate_up_proj"))
        if self.has_gate
        else self.act_fn(project(routed.x, "up_proj"))
    )
    out: Tensor = shard.ep.combine(project(inner, "down_proj"), routed, weights=routed.weights)
    return out.to(hidden_states.dtype)


def _check(name: str, module: Any) -> None:
    if hasattr(module, "expert_shard"):
        raise ValueError(f"{name} is sharded already")
    projections = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    expected = {*projections, *(f"{each}_bias" for each in projections if module.has_bias)}
    found = dict(module.named_parameters())
    is_plain = all(type(weights) is nn.Parameter and weights.element_size() > 1 for weights in found.values())
    if set(found) != expected or not is_plain or getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"{name} cannot be sharded: it is quantized or distributed, or has more than two projections"
        )


def shard_experts(
    model: nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    replica_group: dist.ProcessGroup | None = None,
) -> set[nn.Parameter]:
    """Keeps only this rank's experts of each layer, in place, and returns what `exclude_experts` does.

    Call it before making an optimizer, and before DDP or FSDP2.
    """
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if all(hasattr(module, trait) for trait in TRAITS)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no experts of the kind that transformers 5 makes")
    for name, module in layers.items():
        _check(name, module)
    for module in layers.values():
        module.expert_shard = Shard(module.down_proj.shape[0], group, replica_group)
        kept = module.expert_shard.ep.local_experts
        for name, whole in list(module.named_parameters()):
            part = whole.detach()[kept.start : kept.stop].clone(memory_format=torch.contiguous_format)
            setattr(module, name, nn.Parameter(part, whole.requires_grad))
        module.forward = types.MethodType(_forward, module)
    return exclude_experts(model)
