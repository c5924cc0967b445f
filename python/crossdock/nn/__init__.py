"""Ready layers on ExpertParallel."""

from crossdock.nn._moe import MoE
from crossdock.nn._shard import exclude_experts
from crossdock.nn._transformers import shard_experts

__all__ = ["MoE", "exclude_experts", "shard_experts"]
