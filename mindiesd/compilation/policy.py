"""Which matches become operators."""

import math
from dataclasses import dataclass

from .report import FusionReport
from .shapes import Value, example_size

# Where a fusion beats the code that Inductor generates, by `mindiesd bench wan_block flux_block`.
_WINS_ON_CPU = frozenset({"rms_norm", "rope", "adaln", "norm_rope_concat"})
_SMALLEST_ON_CPU = 2**16  # elements; an estimate of where a call starts to repay its overhead


def pays(name: str, value: Value) -> bool:
    if value.device.type == "cpu":
        return name in _WINS_ON_CPU and math.prod(example_size(size) or 0 for size in value.shape) >= _SMALLEST_ON_CPU
    # On the NPU the alternative is a kernel for each step. On CUDA it is Inductor's kernels, which launch faster.
    return value.device.type == "npu"


@dataclass(frozen=True)
class Policy:
    enabled: frozenset[str]
    force: bool
    report: FusionReport

    def accepts(self, name: str, value: Value) -> bool:
        """Decides on one match, and counts it."""
        # The fast GELU changes the result, which must not depend on the device or the size.
        accepted = name in self.enabled and (self.force or name == "fast_gelu" or pays(name, value))
        self.report.matched[name] += 1
        if accepted:
            self.report.applied[name] += 1
        return accepted
