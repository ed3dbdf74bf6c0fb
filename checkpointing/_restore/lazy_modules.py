"""Lazy modules, which make their weights in their first call and not again in a replay."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._torch.objects import after_initialisation, is_uninitialised
from .generators import GeneratorSaver


class InitialisationDraws:
    """The random numbers that lazy modules have drawn for their weights, which a replay skips."""

    def __init__(self, generators: list[GeneratorSaver]) -> None:
        # By the module's id: the generators' marks before it drew, and their snapshots after.
        self._draws: dict[int, tuple[list[object], list[Any]]] = {}
        self._generators = generators

    def defer(self, module: nn.Module, meet: Callable[[nn.Module], None]) -> bool:
        """If `module` is about to make its weights, returns True and calls `meet` once it has."""
        if not is_uninitialised(module):
            return False
        marks = [generator.mark() for generator in self._generators]

        def initialised() -> None:
            self._draws[id(module)] = marks, [generator.save() for generator in self._generators]
            meet(module)

        after_initialisation(module, initialised)
        return True

    def repeat(self, module: nn.Module) -> None:
        """Moves the generators on, if the replay is at the call that initialised `module`."""
        if id(module) not in self._draws:
            return
        marks, after = self._draws[id(module)]
        if all(generator.mark() == mark for generator, mark in zip(self._generators, marks)):
            for generator, snapshot in zip(self._generators, after):
                generator.load(snapshot)
