"""The binding cycle: takes all the units of one reservation through their steps, and ends the reservation.

A reservation may have many unrelated pods. Those that are ready together share one Renew and one Confirm, and one that
waits for a volume does not hold the others up.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from moorage import FailedPrecondition, MoorageError
from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.binding.reservation import Reservation
from moorage_kube.binding.steps import BindingSettings, UnitBinding
from moorage_kube.binding.units import Unit

_GATHER_SECONDS = 0.5
"""How long the units that are ready wait for the others of their reservation."""

_log = logging.getLogger("moorage.binding")

OnFinished = Callable[[UnitBinding, Exception | None], object]
"""Called once for each unit: when all its pods are bound, or when it has failed and is undone and released."""


class BindingCycle:
    """If it is cancelled, it releases nothing. The lease then expires, or another scheduler takes it over."""

    def __init__(self, settings: BindingSettings, reservation: Reservation, on_finished: OnFinished) -> None:
        self._settings, self._reservation, self._on_finished = settings, reservation, on_finished

    async def run(self, units: Sequence[Unit]) -> None:
        renewing = asyncio.create_task(self._reservation.keep_renewing())
        try:
            async with asyncio.TaskGroup() as tasks:
                bindings = [UnitBinding(self._settings, self._reservation, unit) for unit in units]
                preparing = {tasks.create_task(self._prepare(each, tasks)): each for each in bindings}
                while preparing:
                    done, _ = await asyncio.wait(preparing, timeout=_GATHER_SECONDS)
                    if ready := [each for task, each in preparing.items() if task in done and task.result()]:
                        tasks.create_task(self._bind_together(ready, tasks))
                    preparing = {task: each for task, each in preparing.items() if task not in done}
        finally:
            renewing.cancel()

    async def _prepare(self, binding: UnitBinding, tasks: asyncio.TaskGroup) -> bool:
        try:
            await binding.prepare()
        except Exception as error:
            tasks.create_task(self._give_up(binding, error))
            return False
        return True

    async def _bind_together(self, ready: Sequence[UnitBinding], tasks: asyncio.TaskGroup) -> None:
        errors: Sequence[BaseException | None]
        try:
            # This is the last check that the holds still fit. A unit with one that does not then writes nothing.
            await self._reservation.renew()
        except MoorageError as error:
            errors = [error] * len(ready)
        else:
            errors = await asyncio.gather(*(each.bind() for each in ready), return_exceptions=True)
        await self._confirm([decision.pod for each in ready for _, decision in each.bound])
        for binding, failure in zip(ready, errors, strict=True):
            if isinstance(failure, Exception):
                tasks.create_task(self._give_up(binding, failure))
            else:
                self._on_finished(binding, None)

    async def _confirm(self, pods: Sequence[ObjectRef]) -> None:
        """If this fails, the lease still outlasts the mirror's report of the bound pods, which replaces the holds."""
        try:
            if pods:
                await self._reservation.client.confirm(self._reservation.id, pods)
        except MoorageError as error:
            # A pod that has finished or was deleted since it was bound is no cause for concern.
            level = logging.DEBUG if isinstance(error, FailedPrecondition) else logging.WARNING
            _log.log(level, "reservation %s was not confirmed: %s", self._reservation.id, error)

    async def _give_up(self, binding: UnitBinding, error: Exception) -> None:
        await binding.undo()
        bound = {decision.pod.uid for _, decision in binding.bound}
        # A hold that is not released expires.
        with suppress(MoorageError):
            unbound = [pod for pod in binding.unit.held if pod.uid not in bound]
            await self._reservation.client.release(self._reservation.id, unbound)
        self._on_finished(binding, error)
