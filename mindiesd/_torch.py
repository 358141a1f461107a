"""Every private name of torch that the package needs. tests/test_layout.py finds them all in torch 2.11 and 2.13.

Each is imported when first used, because some would load the compiler.
"""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and its forward
PRIVATE_NAMES = {
    # The dispatcher
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "all_operator_names": "torch._C:_dispatch_get_all_op_names",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "excluded_keys": "torch._C:_dispatch_tls_local_exclude_set",
    "excluding_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "setting_key_excluded": "torch._C:_SetExcludeDispatchKeyGuard",
    "without_autocast": "torch._C:_DisableAutocast",
    "without_dispatch_modes": "torch._C:_DisableTorchDispatch",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "without_torch_functions": "torch._C:DisableTorchFunction",
    # Function modes
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "pop_function_mode": "torch.overrides:_pop_mode",
    "push_function_mode": "torch.overrides:_push_mode",
    "sdpa": "torch._C._nn:scaled_dot_product_attention",  # what any wrapper around the public name ends in
    # Tensors and autograd
    "autograd_engine": "torch.autograd:Variable._execution_engine",
    "current_autograd_node": "torch._C:_current_autograd_node",
    "has_storage": "torch._C:_has_storage",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "next_node_number": "torch._C._autograd:_get_sequence_nr",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "to_copy": "torch:ops.aten._to_copy.default",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    # Products of 8-bit matrices
    "cpu_has_vnni": "torch.cpu:_is_vnni_supported",
    "int_mm": "torch:_int_mm",
    "scaled_mm": "torch:_scaled_mm",
    # torch.func
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "allowing_single_level_functions": "torch._functorch.utils:enable_single_level_autograd_function",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "setting_forward_grad": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "transforms_are_active": "torch._C:_are_functorch_transforms_active",
    # The compiler
    "CallFunction": "torch._inductor.pattern_matcher:CallFunction",
    "CallMethod": "torch._inductor.pattern_matcher:CallMethod",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "KeywordArg": "torch._inductor.pattern_matcher:KeywordArg",
    "MULTIPLE": "torch._inductor.pattern_matcher:MULTIPLE",
    "PatternExpr": "torch._inductor.pattern_matcher:PatternExpr",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "eval_frame": "torch._C:_dynamo.eval_frame",
    "functorch_config": "torch._functorch.config",
    "inductor_mode_options": "torch._inductor:list_mode_options",
    "is_match": "torch._inductor.pattern_matcher:is_match",
}


def __getattr__(name: str) -> Any:
    if name not in PRIVATE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = pkgutil.resolve_name(PRIVATE_NAMES[name])
    return found


def runs_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, which would load the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_tracing
def is_exporting() -> bool:
    """An older torch.compile takes torch's own function for true wherever it meets it."""
    return torch.compiler._is_exporting_flag


def schema_of(operator: Any) -> Any:
    return operator._schema


def writes(target: Any) -> bool:
    """Whether the target of a graph's node is an operator that changes an argument."""
    return hasattr(target, "_schema") and target._schema.is_mutable


def number_of(autograd_node: Any) -> int:
    return autograd_node._sequence_nr()


def plain_name(*names: str) -> str:
    """Joins modules' names, without what torch.compile, activation checkpointing and FSDP put into them."""
    wrappers = ("", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for name in names for part in name.split(".") if part not in wrappers)


def wraps_a_compiled_module(module: Any) -> bool:
    return "_orig_mod" in module._modules


def version_of(tensor: Any) -> int | None:
    """Counts changes in place, except in inference mode."""
    return None if tensor.is_inference() else tensor._version


def call_with_undone_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Within a checkpoint torch.compile refuses any change of outer state, even one that `function` takes back."""
    from torch.compiler import is_dynamo_compiling

    if not is_dynamo_compiling():
        return function(*args)
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def compiles_only_inline(function: _Function) -> _Function:
    """torch.compile traces it within a caller, but does not take it up by itself after a graph break."""
    frames = __getattr__("eval_frame")
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def forget_parameters(function: Any) -> None:
    """torch.compile remembers each function's parameters, and would bind new code's arguments by the old ones."""
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


@compiles_only_inline
def outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would take up each function that the uncompiled code calls."""
    return torch.compiler.disable(function) if compiler_is_loaded() else function


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def was_compiled_in_place(module: Any) -> bool:
    return module._compiled_call_impl is not None
