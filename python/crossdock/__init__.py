"""One torch.distributed backend for objects, tensors and mixture-of-experts dispatch and combine."""

import _crossdock_plugin

from crossdock import _fit

_fit.check_torch()
_crossdock_plugin.register()

from crossdock import nn  # noqa: E402
from crossdock._error import Error  # noqa: E402
from crossdock._expert_parallel import ExpertParallel  # noqa: E402
from crossdock._group import Options, Stats, check, init, release, reserve, stats, status  # noqa: E402
from crossdock._pending import Pending  # noqa: E402
from crossdock._routed import Routed  # noqa: E402

__all__ = [
    "Error",
    "ExpertParallel",
    "Options",
    "Pending",
    "Routed",
    "Stats",
    "check",
    "init",
    "nn",
    "release",
    "reserve",
    "stats",
    "status",
]
