"""Importing this tells transformers of our saved format."""

import copy
from typing import Any

from torch import Tensor
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer

from ._pretrained import Config, Method, Quantizer, wrap_save_pretrained


class MindieSDQuantizer(Quantizer, HfQuantizer):  # type: ignore[misc]
    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def was_loaded(self, packed: Tensor) -> bool:
        return getattr(packed, "_is_hf_initialized", False)

    def get_state_dict_and_metadata(self, model: Any, *_: object, **__: object) -> Any:
        return self.packed(model.state_dict()), {}


def _describe(model: Any, config: Config) -> None:
    model.hf_quantizer = MindieSDQuantizer(config)
    model.config = copy.copy(model.config)
    model.config.quantization_config = config.to_dict()


AUTO_QUANTIZATION_CONFIG_MAPPING[Method.MINDIESD.value] = Config
AUTO_QUANTIZER_MAPPING[Method.MINDIESD.value] = MindieSDQuantizer
wrap_save_pretrained(PreTrainedModel, _describe)
