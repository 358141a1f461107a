"""Shows what sparse attention does to a Wan checkpoint's video: a table, a picture and the videos.

Needs diffusers, transformers, matplotlib and imageio[ffmpeg].
"""

import argparse
import importlib
import sys
import tempfile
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
    parser.add_argument("--output", type=Path, default=Path("wan-comparison"), help="a folder")
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--width", type=int, default=832)
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.7, 0.8, 0.9])
    parser.add_argument("--method", help="clustered, the default, or rainfusion")
    parser.add_argument("--min-tokens", type=int, help="shorter attention stays dense")
    parser.add_argument("--dense-steps", type=int, help="how many of the first steps stay dense; a fifth by default")
    return parser.parse_args()


def load(checkpoint: str) -> Any:
    from diffusers import WanPipeline

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Wan's decoder needs float32.
    dtypes = {"vae": torch.float32, "default": torch.bfloat16 if accelerator else torch.float32}
    try:
        return WanPipeline.from_pretrained(checkpoint, dtype=dtypes).to(accelerator or "cpu")
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {checkpoint}: {error}")


def save_video(frames: torch.Tensor, path: Path) -> None:
    from diffusers.utils import export_to_video

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # a failed export keeps an earlier video
        export_to_video(list(frames.numpy()), str(Path(folder, path.name)), fps=16, quality=9)
        Path(folder, path.name).replace(path)


def main() -> None:
    options = parse_options()
    try:  # fail now, rather than after the videos have been generated
        importlib.import_module("matplotlib")
        options.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.output) as folder:
            save_video(torch.zeros(2, 16, 16, 3), Path(folder, "trial.mp4"))
    except (ImportError, OSError) as error:
        sys.exit(f"Could not write videos and a picture into {options.output}: {error}")
    pipeline = load(options.checkpoint)
    pipeline.set_progress_bar_config(disable=True)
    sizes = {"height": options.height, "width": options.width, "num_frames": options.frames}

    def job() -> Any:
        generator = torch.Generator().manual_seed(options.seed)
        return pipeline(options.prompt, **sizes, num_inference_steps=options.steps, generator=generator)

    shared = {name: x for name in ("method", "min_tokens", "dense_steps") if (x := getattr(options, name)) is not None}
    try:
        result = mindiesd.evaluate(pipeline, job, *({"sparsity": x} | shared for x in options.sparsity))
    except mindiesd.ParametersInvalid as error:
        sys.exit(str(error))
    print(f"With {result.rows[-1].name}:\n{result.rows[-1].report}\n\n{result}")
    save_video(result.dense.output, options.output / "dense.mp4")
    for row in result.rows:
        save_video(row.output, options.output / f"sparsity-{row.settings['sparsity']}.mp4")
    result.plot(options.output / "comparison.png")
    print(f"The videos and comparison.png are in {options.output}")


if __name__ == "__main__":
    main()
