"""Names PyTorch's modules, and tells the profile which blocks are parameters, gradients and state.

A kind holds for a block's whole life, so it is enough to look once while the block lives.
"""

import functools
import itertools
import operator
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _frames, _imports, _patch

# In the order of unipool_kind.
KINDS = (
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "temporaries",
    "graphs",
    "other",
)
_PARAMETERS, _GRADIENTS, _STATE, *_, _OTHER = range(len(KINDS))
SECONDS_BETWEEN_SURVEYS = 1.0
SHARE_OF_TIME_FOR_SURVEYS = 0.005

# Each call of a module reads this attribute, which is None in the class.
_READ_BY_CALLS = "_compiled_call_impl"
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

torch: Any = None  # until the program imports it

# The profile knows a module by a number. 0 is for none, and modules.c gives 1 itself.
_numbers: dict[str, int] = defaultdict(itertools.count(2).__next__, compiled=1)


@dataclass(slots=True)
class _Known:
    module: weakref.ref[Any]
    number: int
    model_size: int
    """The count of modules in the model that named it. The largest gives the fullest path."""


# By id, since a module or an optimizer need not be hashable. Tensors are never referred to, since
# even a weak reference keeps PyTorch from swapping one.
_modules: dict[int, _Known] = {}
_models = weakref.WeakValueDictionary[int, Any]()
_optimizers = weakref.WeakValueDictionary[int, Any]()
_stepped = weakref.WeakValueDictionary[int, Any]()
_with_loose_parameters = weakref.WeakValueDictionary[int, Any]()
_next_survey = 0.0
_backward_passes = itertools.count()


def names() -> dict[int, str]:
    return {number: name for name, number in list(_numbers.items())}


def _fold(path: str, model: Any) -> str:
    """A path that would say nothing by itself starts with the model's class."""
    parts = ["*" if part.isdecimal() else part for part in path.split(".")]
    parts = [part for part in parts if part and part not in _WRAPPERS]
    if parts[:1] in ([], ["*"]):
        parts.insert(0, type(getattr(model, "_orig_mod", model)).__name__)
    return ".".join(parts)


def _forget(key: int, _: object) -> None:
    _modules.pop(key, None)
    _frames.number_module(key, 0)


def _name(model: Any) -> list[_Known]:
    """Gives the modules whose names it has set. A compiler's graph borrows a model's parts."""
    members = list(model.named_modules())
    size = 0 if issubclass(type(model), torch.fx.GraphModule) else len(members)
    named = []
    for path, module in members:
        if (key := id(module)) in _modules and _modules[key].model_size > size:
            continue
        number = _numbers[_fold(path, model) if size else "compiled"]
        _modules[key] = _Known(weakref.ref(module, functools.partial(_forget, key)), number, size)
        named.append(_modules[key])
        _frames.number_module(key, number)
        if module is model:
            _models[key] = model
        else:
            _models.pop(key, None)
    return named


def _all_modules() -> list[_Known]:
    """Those of the largest model come last, so that a shared tensor ends up as theirs."""
    return sorted(_modules.values(), key=operator.attrgetter("model_size"))


def _classify(tensor: Any, kind: int, number: int) -> None:
    if hasattr(tensor, "__tensor_flatten__"):  # a sharded or quantized one wraps others
        for name in tensor.__tensor_flatten__()[0]:
            _classify(getattr(tensor, name), kind, number)
    elif getattr(tensor, "is_cuda", False) and not hasattr(tensor, "fake_mode"):
        try:  # noqa: SIM105 (this runs for each gradient of each step)
            _frames.classify(tensor.data_ptr(), tensor.nbytes, kind, number)
        except RuntimeError:  # it has no storage of its own, as a sparse one has not
            pass


def _tensors(modules: Iterable[_Known], table: str) -> Iterator[tuple[Any, int]]:
    for known in modules:
        if tensors := getattr(known.module(), table, None):
            for tensor in list(tensors.values()):
                if tensor is not None:
                    yield tensor, known.number


def _parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _classify_gradients(parameters: Iterable[tuple[Any, int]]) -> None:
    for parameter, number in parameters:
        if parameter.is_leaf and (gradient := parameter.grad) is not None:
            _classify(gradient, _GRADIENTS, number)


def _classify_modules(modules: list[_Known]) -> None:
    for buffer, number in _tensors(modules, "_buffers"):
        _classify(buffer, _OTHER, number)
    for parameter, number in _tensors(modules, "_parameters"):
        _classify(parameter, _PARAMETERS, number)
    _classify_gradients(_tensors(modules, "_parameters"))


def _classify_optimizer(optimizer: Any, numbers: dict[int, int]) -> None:
    loose = [(each, 0) for each in _parameters_of(optimizer) if id(each) not in numbers]
    for parameter, _ in loose:
        _classify(parameter, _PARAMETERS, 0)
        _with_loose_parameters[id(optimizer)] = optimizer
    _classify_gradients(loose)
    for parameter, state in list(getattr(optimizer, "state", {}).items()):
        for value in list(state.values()) if isinstance(state, dict) else [state]:
            for tensor in value if isinstance(value, list | tuple) else [value]:
                _classify(tensor, _STATE, numbers.get(id(parameter), 0))


def _survey() -> None:
    global _next_survey
    began = time.monotonic()
    for model in list(_models.values()):
        _name(model)  # it may have gained modules
    modules = _all_modules()
    # Tensor subclasses and modes must not run code for what is read here.
    with torch._C.DisableTorchFunction():
        _classify_modules(modules)
        numbers = {id(parameter): number for parameter, number in _tensors(modules, "_parameters")}
        for optimizer in list(_optimizers.values()):
            _classify_optimizer(optimizer, numbers)
    took = time.monotonic() - began
    _next_survey = began + max(SECONDS_BETWEEN_SURVEYS, took / SHARE_OF_TIME_FOR_SURVEYS)


def _search_and_survey(_: None) -> None:
    """Finds the modules and optimizers that have not run yet, or run only as compiled code."""
    modules = []
    for found in _frames.instances(torch.nn.Module, torch.optim.Optimizer):
        if not issubclass(type(found), torch.nn.Module):
            _optimizers[id(found)] = found
        elif "_modules" in vars(found):  # or its constructor has not run
            modules.append(found)
    children = {id(child) for module in modules for child in module._modules.values()}
    _models.update({id(module): module for module in modules if id(module) not in children})
    _survey()


def survey_all() -> None:
    if hasattr(torch, "optim"):
        _frames.call_uncompiled(_search_and_survey, None)


def _on_first_call(model: Any) -> None:
    # It hides the class's attribute, so that later calls do not come here.
    for _, module in model.named_modules():  # a model may have its own `modules`
        vars(module).setdefault(_READ_BY_CALLS, None)
    with torch._C.DisableTorchFunction():
        _classify_modules([known for known in _name(model) if known.model_size])


def _after_backward() -> None:
    # The second search finds the state that a compiled optimizer has made since the first.
    if next(_backward_passes) < 2:
        return _search_and_survey(None)
    if time.monotonic() > _next_survey:
        return _survey()
    with torch._C.DisableTorchFunction():
        for optimizer in list(_with_loose_parameters.values()):
            _classify_gradients((parameter, 0) for parameter in _parameters_of(optimizer))
        _classify_gradients(_tensors(_all_modules(), "_parameters"))


def _after_first_step(optimizer: Any) -> None:
    _optimizers[id(optimizer)] = _stepped[id(optimizer)] = optimizer
    _survey()


def _after_step(optimizer: Any, *_: object) -> None:
    if not torch.compiler.is_compiling() and id(optimizer) not in _stepped:
        _frames.call_uncompiled(_after_first_step, optimizer)


class _FirstCall:
    """A class's attribute that is None, and reports its reader. torch.compile can trace it."""

    def __get__(self, module: Any, _: object = None) -> None:
        if module is not None and not torch.compiler.is_compiling():
            _frames.call_uncompiled(_on_first_call, module)


def _watch_dynamo() -> None:
    """Between two graphs each would be compiled as a function of its own, and report nothing."""
    for function in (_FirstCall.__get__, _after_step):
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def _watch_torchscript() -> None:
    """It would try to compile the attribute, once a module has its own."""
    sys.modules["torch.jit._recursive"].ignored_attributes.append(_READ_BY_CALLS)


def _watch_modules() -> None:
    global torch
    torch = sys.modules["torch"]
    _frames.watch_torch(torch._C._dynamo.eval_frame.set_eval_frame, _after_backward)
    base = sys.modules["torch.nn.modules.module"].Module
    setattr(base, _READ_BY_CALLS, _FirstCall())
    # It sets that attribute itself.
    _patch.before(base, "compile", lambda model, *_, **__: getattr(model, _READ_BY_CALLS))


def _watch_optimizers() -> None:
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_step)


def _watch_captures() -> None:
    graph = sys.modules["torch.cuda.graphs"].CUDAGraph
    _patch.before(graph, "capture_begin", lambda *_, **__: _frames.note_capture(True))
    _patch.before(graph, "capture_end", lambda *_, **__: _frames.note_capture(False))


def watch() -> None:
    _imports.when_imported("torch.nn.modules.module", _watch_modules)
    _imports.when_imported("torch.optim.optimizer", _watch_optimizers)
    _imports.when_imported("torch.cuda.graphs", _watch_captures)
    _imports.when_imported("torch._dynamo.eval_frame", _watch_dynamo)
    _imports.when_imported("torch.jit._recursive", _watch_torchscript)
