"""The report's first sentence: how many of the free GPUs the pending pods can use."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_cli.gpus import Gpu, PageStruct
from moorage_cli.output.text import format_devices, pluralize
from moorage_cli.report.pending import PendingGroup


class Usable(PageStruct, omit_defaults=False):
    """What the pending pods would get if they were all placed now."""

    gpus: float
    pods: int
    exact: bool
    """If not, they would get at least this."""


def headline(gpus: Sequence[Gpu], pending: Sequence[PendingGroup], usable: Usable | None) -> str:
    """`usable` is None if the server did not measure it."""
    if not gpus:
        return "This cluster has no GPUs."
    whole = sum(gpu.state == "free" for gpu in gpus)
    amount = round(whole + sum(1 - gpu.used for gpu in gpus if gpu.state in ("shared", "split")), 1)
    # The rest of a shared or split GPU is room for a pod too, but the page does not call it free.
    word, noun = "free" if amount == whole else "unused", "GPU" if amount == 1 else "GPUs"
    amount = round(amount) if amount >= 1000 else amount
    supply = f"{format_devices(amount) if amount else 'No'} {noun} {'is' if amount == 1 else 'are'} {word}"
    waiting = sum(len(group.pods) for group in pending)
    if not waiting:
        return f"{supply}, and no pod is pending."
    if not any(group.wants_devices for group in pending):
        return f"{supply}, and no pending pod asks for one."
    if not amount or usable is None or not (usable.gpus or usable.exact):
        return f"{supply}, and {pluralize(waiting, 'pod')} {'is' if waiting == 1 else 'are'} pending."
    if not usable.gpus:
        return f"{supply}, but the pending pods can use {'none of them' if amount != 1 else 'none of it'}."
    taken = f"{'' if usable.exact else 'at least '}{format_devices(usable.gpus)}"
    sentence = f"The pending pods can use {taken} of the {format_devices(amount)} {word} {noun}"
    if usable.exact and usable.pods < waiting:
        return f"{sentence}, which leaves {pluralize(waiting - usable.pods, 'pod')} waiting."
    return f"{sentence}."
