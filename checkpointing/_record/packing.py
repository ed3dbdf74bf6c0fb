"""The hook that autograd calls with each tensor that it saves."""

import torch
from torch import Tensor

from .._torch.compiler import is_called_by_compiled_code
from .._torch.dispatch import hidden_from_dynamo
from .._torch.graph import next_node_number
from .._torch.modes import mode_switches
from .._torch.objects import is_under_torch_func, version_witness, without_own_graph
from .recorder import Recorder
from .saved import Packed
from .values import COMPILED, INPUT, PLAIN, UNUSUAL, Value, storage_behind, view_for, whole


@hidden_from_dynamo
def pack(recorder: Recorder, tensor: Tensor) -> Packed:
    """Hands a tensor that the region has made to `recorder.saved`, and keeps any other as it is."""
    functions, dispatch, transforms = mode_switches()
    with functions(), dispatch(), transforms():
        storage = storage_behind(tensor) if type(tensor) in PLAIN else None
        if storage is not None and recorder.is_open:
            return _pack_plain(recorder, tensor, storage)
    packed = Packed(without_own_graph(tensor))
    if tensor.grad_fn is not None:
        why = "tensors that torch.func saves" if is_under_torch_func() else UNUSUAL
        recorder.saved.count_kept(packed, tensor.numel() * tensor.element_size(), why)
    return packed


def _pack_plain(recorder: Recorder, tensor: Tensor, storage: torch.UntypedStorage) -> Packed:
    storages, all_saved = recorder.storages, recorder.saved
    if (memory := storages.memories.get(id(storage))) is None:
        is_compiled = not tensor.requires_grad and is_called_by_compiled_code()
        memory = storages.meet(
            storage, Value(storage.nbytes(), why_kept=COMPILED if is_compiled else INPUT)
        )
    storages.check(tensor, memory)
    is_in_a_dataset = not storage.resizable() and 2 * tensor.nbytes < storage.nbytes()
    if memory.value.why_kept == INPUT or is_in_a_dataset:
        return Packed(without_own_graph(tensor))
    view = view_for(tensor)
    if (saved := memory.saved()) is None:
        is_lazy = view.is_conj or view.is_neg
        saved = all_saved.add(memory, whole(storage, view.dtype) if is_lazy else tensor.detach())
        if memory.value.operation is None and saved.why_kept is None:  # It crosses the last cut.
            saved.own_stored = storages.store(tensor, memory)
        all_saved.make_room()
    packed = Packed(version_witness(tensor), saved, view)
    packed.position, packed.mass, packed.node = (
        recorder.position,
        all_saved.mass,
        next_node_number(),
    )
    all_saved.register(packed)
    return packed
