"""DeepEP's interface. With CROSSDOCK_REPLACE=deep_ep, `import deep_ep` gives this module."""

import torch

from crossdock.compat.deep_ep import utils
from crossdock.compat.deep_ep._buffer import Buffer, Config
from crossdock.compat.deep_ep._elastic import ElasticBuffer, EPHandle
from crossdock.compat.deep_ep.utils import EventHandle, EventOverlap

# Of the interface. Frameworks choose their calls by it.
__version__ = "2.1.0"
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
    "utils",
]
