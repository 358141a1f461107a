"""The torch that a build is for. Run as a script, prints its facts as JSON, or null if there is no torch."""

import importlib.metadata
import importlib.util
import json
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    python: str
    torch: str
    torch_commit: str
    torch_root: str
    cxx11_abi: bool
    cuda: str | None
    torch_npu: str | None
    torch_npu_root: str | None


def _find_torch_npu() -> tuple[str | None, str | None]:
    # Importing it would need CANN.
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        return None, None
    try:
        return importlib.metadata.version("torch_npu"), str(Path(spec.origin).parent)
    except importlib.metadata.PackageNotFoundError:
        return None, None


def current_target(with_npu: bool) -> Target:
    import torch

    torch_npu, torch_npu_root = _find_torch_npu() if with_npu else (None, None)
    return Target(
        python=sysconfig.get_config_var("SOABI"),
        torch=str(torch.__version__),
        torch_commit=torch.version.git_version,
        torch_root=str(Path(torch.__file__).parent),
        cxx11_abi=torch.compiled_with_cxx11_abi(),
        cuda=torch.version.cuda,
        torch_npu=torch_npu,
        torch_npu_root=torch_npu_root,
    )


if __name__ == "__main__":
    print(json.dumps(asdict(current_target(with_npu=True)) if importlib.util.find_spec("torch") else None))
