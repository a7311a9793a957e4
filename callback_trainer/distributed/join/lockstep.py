"""Keeping ranks in the same passes through a sharded model, which none can run alone.

Before each forward or backward pass, the ranks tell each other their intents in a collective. One
that wants something else, because it has skipped a batch or has none, runs a dummy pass and asks
again. If all ranks offer the same passes for some batches, they need no collective during those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import TrainingError
from ...tensors import map_tensors
from ..comm import OutOfStep, Ranks, Reduced
from .dummy_pass import DummyPasses, ModelCall, zero_from
from .reductions import ReductionHistory
from .tensor_group import Intent, TensorGroup

_TRAINED = 1
"""The number of the trained model. Frozen ones have higher numbers, and their passes go first."""


class _Intents(NamedTuple):
    """All ranks' intents, and whatever else they came to compare."""

    forward: Reduced
    """The model's number times the number of ranks, plus the number of later ranks. So the
    maximum names the model that is called next, and the first rank that wants to call it."""
    backward: Reduced
    weight: Reduced
    offer: Reduced
    rest: list[Reduced]


class Lockstep:
    """The hooks and collectives that keep this rank in every pass that any rank runs."""

    def __init__(
        self,
        model: Any,
        units: Sequence[nn.Module],
        ranks: Ranks,
        device: torch.device,
        make_room: Callable[[float], None],
    ) -> None:
        self._model, self._ranks, self._device = model, ranks, device
        self._make_room = make_room
        self._history = ReductionHistory(model)
        self._dummies: dict[int, DummyPasses] = {}
        self._group = TensorGroup(ranks, device) if ranks.ranks_per_batch > 1 else None
        self._outputs: list[Tensor] = []  # of the passes that no backward pass has followed
        self._inputs: Any = None
        self._agreed = 0  # batches still to run without a collective
        self._passes_promised = self._passes_run = 0  # forward, in each of those batches
        self._watch(model, units)
        model.register_forward_hook(torch.compiler.disable(self._after_forward))
        ranks.join = lambda values: self._wait_for_turn(Intent(), values)[1].rest

    def add_frozen(self, model: nn.Module) -> None:
        """A further sharded model, which has no backward pass. All ranks add them in one order."""
        self._watch(model, units=[])

    def _watch(self, model: nn.Module, units: Sequence[nn.Module]) -> None:
        number = len(self._dummies) + 1
        self._dummies[number] = DummyPasses(model, units, self._device)
        hook = functools.partial(torch.compiler.disable(self._before_forward), number)
        model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)

    def share_skip(self, skips: bool) -> bool:
        """At the start of a batch: whether any rank of this tensor group skips it."""
        if self._group is None or self._agreed:
            return skips
        while True:
            intent, calls = self._group.settle(Intent(skips=skips))
            if intent.skips is not None:
                return intent.skips
            if self._take_part(intent, calls, ()):
                raise OutOfStep(
                    f"Rank {self._ranks.rank} begins a batch, and others of its tensor group do "
                    "not. Give them the same batches, by trainer.data_rank."
                )

    def offer(self, weight: float, batches: int, passes: int) -> None:
        """Each of this rank's next batches takes so many forward passes, and one backward pass."""
        if self._agreed or len(self._dummies) > 1:  # an offer says nothing of frozen models
            return
        _, intents = self._wait_for_turn(Intent(weight=weight, offer=batches), [passes])
        if intents.offer.min and intents.weight.max and intents.rest[0].is_unanimous:
            self._make_room(intents.weight.max)
            self._passes_promised, self._passes_run = passes, 0
            self._agree_on(int(intents.offer.min))

    def _agree_on(self, batches: int) -> None:
        # The root's weights are needed again as soon as the forward pass ends. They may stay
        # gathered only where a backward pass is sure to follow and put them away.
        stays_gathered = batches and self._passes_promised == 1
        self._model.set_reshard_after_forward(not stays_gathered, recurse=False)
        self._agreed = batches

    def _refuse_broken_promise(self) -> None:
        raise TrainingError(
            f"model_calls_per_batch() gave {self._passes_promised}, but this batch has taken "
            f"{self._passes_run}. Let it return None if the number of the model's calls varies."
        )

    def _before_forward(self, number: int, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._dummies[number].is_running:
            return
        if not self._agreed:
            self._inputs = args, kwargs
            self._wait_for_turn(Intent(forward=number))
            self._inputs = None
            return
        self._passes_run += 1
        if self._passes_run > self._passes_promised:
            self._refuse_broken_promise()
        if self._group:
            self._group.check_inputs((args, kwargs))

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        def keep(item: Any) -> Any:
            if isinstance(item, Tensor) and item.requires_grad:
                self._outputs.append(item)
            return item

        if not self._agreed:
            map_tensors(keep, output)

    def end_window(self) -> None:
        self._outputs = []
        if self._agreed:  # an error has cut the agreed batches short
            self._agree_on(0)
            self._model.reshard()

    def join_backward(self, loss: Tensor, weight: float) -> Tensor | None:
        """The loss to differentiate, or `None` for a batch without weight, after its dummy pass."""
        if self._agreed:
            if self._passes_run != self._passes_promised:
                self._refuse_broken_promise()
            self._passes_run = 0
            if not weight:
                self._dummies[_TRAINED].backward([loss] if loss.requires_grad else [])
            self._agreed -= 1
            if not self._agreed:
                self._agree_on(0)
            return loss if weight else None
        intent, intents = self._wait_for_turn(Intent(backward=True, weight=weight))
        outputs, self._outputs = self._outputs, []
        if not intent.weight:
            self._dummies[_TRAINED].backward(outputs)
            return None
        # Ranks must pass through the same blocks, and a dummy pass goes back from all outputs.
        link = None if intents.weight.min else zero_from(outputs)
        return loss if link is None else loss + link

    def _wait_for_turn(
        self, wanted: Intent, values: Sequence[float] = ()
    ) -> tuple[Intent, _Intents]:
        """Run dummy passes beside the others' passes until this rank's intent is next."""
        while True:
            intent, calls = self._group.settle(wanted) if self._group else (wanted, {})
            if intents := self._take_part(intent, calls, values):
                return intent, intents

    def _take_part(
        self, intent: Intent, calls: dict[int, int], values: Sequence[float]
    ) -> _Intents | None:
        """One collective, whose result is returned if `intent` is next. Forward passes go first."""
        intents = self._reduce(intent, values)
        if intents.offer.max:
            return intents if intent.offer else None
        if model := int(intents.forward.max) // self._ranks.size:
            callers = [rank for rank, called in calls.items() if called == model]
            borrowed = self._lend_inputs(intents.forward, callers)
            if intent.forward == model:
                return intents
            self._dummies[model].forward(borrowed)
            return None
        if intents.backward.max:
            # FSDP adds the ranks' gradients at once, so they must scale their losses alike.
            self._make_room(intents.weight.max)
            if not intent.backward:
                outputs, self._outputs = self._outputs, []
                self._dummies[_TRAINED].backward(outputs)
                return None
        return intents

    def _reduce(self, intent: Intent, values: Sequence[float]) -> _Intents:
        size, rank = self._ranks.size, self._ranks.rank
        own = (
            intent.forward * size + (size - 1 - rank),
            intent.backward,
            intent.weight,
            intent.offer,
        )
        row = [self._history.checksum, *own, *values]
        histories, forward, backward, weight, offer, *rest = self._ranks.reduce(row)
        self._history.check(histories)
        return _Intents(forward, backward, weight, offer, rest)

    def _lend_inputs(self, forward: Reduced, callers: list[int]) -> Any:
        """The call for a dummy pass to repeat. `callers` are this tensor group's real callers."""
        ranks, received = self._ranks, [None]

        def call_of(lender: int) -> Any:
            return ModelCall.now(self._inputs, self._device) if ranks.rank == lender else None

        model, later_ranks = divmod(int(forward.max), ranks.size)
        if forward.min // ranks.size != model:
            lender = ranks.size - 1 - later_ranks
            received = [call_of(lender)]
            dist.broadcast_object_list(received, lender, group=ranks.group)
        if self._group and len(callers) == ranks.ranks_per_batch:
            self._group.check_inputs(self._inputs)
        elif self._group and callers:
            return self._group.share(call_of(callers[0]), callers[0])
        return received[0]
