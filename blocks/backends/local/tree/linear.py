"""Frozen linear layers and their LoRA, faster in float32 on a CPU and under autocast."""

import os
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

# oneDNN keeps a compiled kernel for every shape, and each pass has a new length: by default, a gigabyte's worth.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "256")


def speed_up_linear_layers(model: nn.Module) -> None:
    """Changes only how layers compute: parameters, their names and what is saved stay as peft made them."""
    for module in model.modules():
        if type(module) is lora.Linear and _is_plain_lora(module):
            module.__class__ = _LoraLinear
        elif type(module) is nn.Linear and not any(parameter.requires_grad for parameter in module.parameters()):
            module.__class__ = _FrozenLinear


def _is_plain_lora(layer: lora.Linear) -> bool:
    """One adapter, and none of DoRA, dropout or trained biases."""
    if len(layer.active_adapters) != 1 or layer.lora_variant or type(layer.base_layer) is not nn.Linear:
        return False
    name = layer.active_adapters[0]
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return name in layer.lora_A and len(trained) == 2 and not getattr(layer.lora_dropout[name], "p", 0)


def _suits(inputs: Tensor) -> bool:
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and inputs.numel() > 0 and torch.backends.mkldnn.is_available()


class _FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        if self.weight.requires_grad or not _suits(input):
            return super().forward(input)
        return _Product.apply(input, self.weight, self.bias, None, None, 0.0)


class _LoraLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        under_autocast = torch.is_autocast_enabled(x.device.type)
        if self.disable_adapters or self.merged or args or kwargs or not (under_autocast or _suits(x)):
            return super().forward(x, *args, **kwargs)
        name, base = self.active_adapters[0], self.base_layer
        down: Any = self.lora_A[name].weight
        up: Any = self.lora_B[name].weight
        if under_autocast:  # peft would widen the input to float32, only for autocast to narrow it again.
            rows = x.flatten(0, -2)
            return base(rows).addmm(rows @ down.T, up.T, alpha=self.scaling[name]).unflatten(0, x.shape[:-1])
        return _Product.apply(x, base.weight, base.bias, down, up, self.scaling[name])


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN's product. torch's default, MKL, leaves AVX-512 unused on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """Adds the low-rank term in place, where peft allocates three more tensors of the output's size."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        output = _linear(inputs, weight, bias)
        if down is None or up is None:
            ctx.save_for_backward(weight)
            return output
        low = _linear(inputs.reshape(-1, inputs.shape[-1]), down).mul_(scale)
        output.view(len(low), -1).addmm_(low, up.T)
        ctx.save_for_backward(weight, inputs, low, down, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, *adapter = ctx.saved_tensors
        to_inputs = _linear(gradients[0], weight.T) if ctx.needs_input_grad[0] else None
        if not adapter:
            return to_inputs, None, None, None, None, None
        inputs, low, down, up = adapter
        to_output = gradients[0].reshape(len(low), -1)
        to_low = _linear(to_output, up.T).mul_(ctx.scale)
        if to_inputs is not None:
            to_inputs.view(len(low), -1).addmm_(to_low, down)
        return to_inputs, None, None, to_low.T @ inputs.reshape(len(low), -1), (low.T @ to_output).T, None
