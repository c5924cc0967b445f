import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from crossdock.nn._shard import Shard, compute_dtype, grouped_product


class MoE(nn.Module):
    """A top-k router and SwiGLU experts, which are spread over `group`.

    With `max_tokens`, the most that any rank passes at once, it can be captured in a CUDA graph wherever
    PyTorch's grouped_mm can: in bfloat16, on sm_90 and sm_100. `replica_group` has the ranks that hold the
    same experts as this one, if others do.
    """

    def __init__(
        self,
        hidden: int,
        expert_hidden: int,
        num_experts: int,
        top_k: int,
        group: dist.ProcessGroup | None = None,
        *,
        replica_group: dist.ProcessGroup | None = None,
        max_tokens: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.expert_shard = Shard(num_experts, group, replica_group)
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, which is {num_experts}, not {top_k}")
        self.ep, self.top_k = self.expert_shard.ep, top_k
        self.capacity = None if max_tokens is None else self.ep.max_rows(max_tokens, top_k)
        held = len(self.ep.local_experts)
        self.router = nn.Linear(hidden, num_experts, bias=False, device=device, dtype=dtype)
        self.gate_up = nn.Parameter(torch.empty(held, hidden, 2 * expert_hidden, device=device, dtype=dtype))
        self.down = nn.Parameter(torch.empty(held, expert_hidden, hidden, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """From one seed on all ranks, each expert gets weights of its own, however many ranks there are."""
        seed = int(torch.randint(2**31, (), device="cpu"))
        for index, expert in enumerate([] if self.down.is_meta else self.ep.local_experts):
            generator = torch.Generator(self.down.device).manual_seed(seed + expert)
            for weights in (self.gate_up, self.down):
                bound = weights.shape[1] ** -0.5
                weights.detach()[index].uniform_(-bound, bound, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        tokens, dtype = x.reshape(-1, x.shape[-1]), compute_dtype(self.down)
        logits, ids = self.router(tokens).topk(self.top_k)
        weights = logits.softmax(-1, dtype=torch.float32)
        routed = self.ep.dispatch(tokens.to(dtype), ids, weights, capacity=self.capacity)
        gate_up, down = (
            self.expert_shard.weight(parameter, dtype) for parameter in (self.gate_up, self.down)
        )
        gate, up = grouped_product(routed.x, gate_up, routed.offsets).chunk(2, -1)
        y = grouped_product(F.silu(gate) * up, down, routed.offsets)
        return self.ep.combine(y, routed, weights=routed.weights).view(x.shape)
