"""Gives a tiny gpt-oss its experts in the form in which that was published."""

import torch
from helpers.foreign_models import edit_json, edit_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def pack_experts(folder, model):
    """The folder gets random blocks, and the model their values as transformers reads them."""

    def pack(tensors):
        for name, weights in model.state_dict().items():
            if name.endswith(("gate_up_proj", "down_proj")):
                count, inputs, outputs = tensors.pop(name).shape
                shape = (count, outputs, inputs // 32)
                blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
                scales = torch.randint(120, 123, shape, dtype=torch.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                weights.copy_(convert_moe_packed_tensors(blocks, scales))

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", quantization_config=MXFP4)
