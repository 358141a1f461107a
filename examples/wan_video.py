"""Generates a video with a Wan checkpoint and sparse attention. Needs diffusers, transformers and imageio[ffmpeg]."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mindiesd

# isort: split
import torch

# diffusers imports torch_npu whenever it is installed, and fails with it where CANN is absent.
sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder, or a name such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--prompt", default="A red fox trots through fresh snow at sunrise.")
    parser.add_argument("--output", type=Path, default=Path("wan.mp4"))
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--width", type=int, default=832)
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--method", default="clustered", help="or rainfusion")
    parser.add_argument("--min-tokens", type=int, help="shorter attention stays dense")
    parser.add_argument("--dense-steps", type=int, help="how many of the first steps stay dense; a fifth by default")
    parser.add_argument("--dense", action="store_true", help="leave attention dense, to compare")
    options = parser.parse_args()
    if not os.access(options.output.parent, os.W_OK):
        parser.error(f"cannot write into {options.output.parent}")
    return options


def load(checkpoint: str) -> Any:
    from diffusers import WanPipeline

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Wan's decoder needs float32.
    dtypes = {"vae": torch.float32, "default": torch.bfloat16 if accelerator else torch.float32}
    try:
        return WanPipeline.from_pretrained(checkpoint, dtype=dtypes).to(accelerator or "cpu")
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {checkpoint}: {error}")


def main() -> None:
    options = parse_options()
    from diffusers.utils import export_to_video

    with tempfile.TemporaryDirectory() as folder:  # fail now, rather than after the video has been generated
        export_to_video([torch.zeros(16, 16, 3).numpy()] * 2, str(Path(folder, options.output.name)))
    pipeline = load(options.checkpoint)
    sparse = None
    if not options.dense:
        settings = {name: getattr(options, name) for name in ("sparsity", "method", "min_tokens", "dense_steps")}
        try:
            sparse = mindiesd.sparsify(pipeline, **settings)
        except mindiesd.ParametersInvalid as error:
            sys.exit(str(error))

    start = time.perf_counter()
    result = pipeline(
        options.prompt,
        height=options.height,
        width=options.width,
        num_frames=options.frames,
        num_inference_steps=options.steps,
        generator=torch.Generator().manual_seed(options.seed),
    )
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory(dir=options.output.parent) as folder:  # a failed export keeps an earlier video
        export_to_video(result.frames[0], str(Path(folder, options.output.name)), fps=16)
        Path(folder, options.output.name).replace(options.output)
    if sparse is not None:
        print(sparse.report())
    print(f"Generated {len(result.frames[0])} frames in {seconds:.1f} s, and saved them to {options.output}")


if __name__ == "__main__":
    main()
