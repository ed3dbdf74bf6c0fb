"""Sums of gradients over the blocks of a loop."""

import torch
from torch import Tensor


class Sum:
    """A running sum of gradients.

    It is None until it has a term, and sparse while all terms are. Terms in half precision are
    added in single precision.
    """

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._dtype: torch.dtype | None = None
        self._owned = False  # The first term may be a tensor that others still use.

    def add(self, term: Tensor | None) -> None:
        total = self._total
        if term is None:
            return
        if total is None:
            self._total, self._dtype = term, term.dtype
        elif self._owned and not torch.is_grad_enabled():
            total.add_(term)
        else:
            if total.is_floating_point() and total.element_size() < 4:
                total = total.float()
            dense_first = total.layout == torch.strided
            self._total = (
                total + term.to(total.dtype) if dense_first else term.to(total.dtype) + total
            )
            self._owned = self._total.layout == torch.strided

    def result(self) -> Tensor | None:
        return None if self._total is None else self._total.to(self._dtype)
