"""Importing this tells diffusers of our saved format."""

from typing import Any

from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer

from ._pretrained import Config, Method, Quantizer, wrap_save_pretrained


class MindieSDQuantizer(Quantizer, DiffusersQuantizer):  # type: ignore[misc]
    is_serializable = True

    def get_state_dict_and_metadata(self, state_dict: dict[str, Any], safe_serialization: bool = False) -> Any:
        return self.packed(state_dict), {}


def _describe(model: Any, config: Config) -> None:
    model.hf_quantizer = MindieSDQuantizer(config)
    model.register_to_config(quantization_config=config.to_dict())


AUTO_QUANTIZATION_CONFIG_MAPPING[Method.MINDIESD.value] = Config
AUTO_QUANTIZER_MAPPING[Method.MINDIESD.value] = MindieSDQuantizer
wrap_save_pretrained(ModelMixin, _describe)
