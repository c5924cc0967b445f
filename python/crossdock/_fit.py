"""PyTorch has no stable ABI for backends, so a build fits one minor version."""

from crossdock import _built_for


def _flavour(version: str, cuda: str | None) -> str:
    minor = ".".join(version.split(".")[:2])
    return f"{minor} with CUDA {cuda.split('.')[0]}" if cuda else f"{minor} without CUDA"


def check_torch() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError("Crossdock needs PyTorch 2.11 or newer: pip install torch") from error
    built = _flavour(_built_for.TORCH, _built_for.CUDA)
    found = _flavour(torch.__version__, torch.version.cuda)
    if built != found:
        raise ImportError(
            f"Crossdock was built for PyTorch {built} but this is PyTorch {found}, so reinstall it from "
            "source with pip install --force-reinstall --no-cache-dir."
        )
