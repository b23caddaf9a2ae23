"""Notes when PyTorch captures a CUDA graph, as `torch.cuda.graph` and `torch.compile` do."""

from __future__ import annotations

from typing import Any

from hvdsafe.adapters.late_hooks import Place
from hvdsafe.gpu.captures import captures

_GRAPHS = (("torch.cuda.graphs", "CUDAGraph"), ("torch.accelerator.graphs", "Graph"))


def _begin(graph: object, *_: Any, **__: Any) -> None:
    captures.begin(graph)


def _end(graph: object, *_: Any, **__: Any) -> None:
    captures.end(graph)


PLACES = [
    *(Place(*graph, "capture_begin", before=_begin, on_error=_end) for graph in _GRAPHS),
    *(Place(*graph, "capture_end", after=_end, on_error=_end) for graph in _GRAPHS),
    Place("torch.cuda.graphs", "CUDAGraph", "capture_end_pre", after=_end, on_error=_end),
]
