"""Keeping ranks in the same passes through a sharded model, which none can run alone.

Before each forward or backward pass the ranks meet. One that has come to the meeting for
anything else, because it skipped a batch or has none, runs a stand-in pass and meets again.
If all ranks offer to run the same passes for some batches, they do not meet during those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...errors import TrainingError
from ...tensors import map_tensors
from ..comm import OutOfStep, Ranks, Tally
from .dummy_pass import Call, StandIn, zero_from
from .tensor_group import TensorGroup, Wish


class _Meeting(NamedTuple):
    """All ranks' wishes, and whatever else they came to compare."""

    lender: Tally  # before a forward pass, a number that is highest on the first rank; else 0
    backward: Tally
    weight: Tally
    offer: Tally
    rest: list[Tally]


class Lockstep:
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
        self._stand_in = StandIn(model, units, device)
        self._group = TensorGroup(ranks, device) if ranks.tensor_size > 1 else None
        self._outputs: list[Tensor] = []  # of the passes that no backward pass has followed
        self._inputs: Any = None
        self._agreed = 0  # batches still to run without meeting
        self._passes_promised = self._passes_run = 0  # forward, in each of those batches
        before, after = map(torch.compiler.disable, (self._before_forward, self._after_forward))
        model.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
        model.register_forward_hook(after)
        ranks.mediator = lambda values: self._wait_for_turn(Wish(), values)[1].rest

    def share_skip(self, skips: bool) -> bool:
        """At the start of a batch: whether any rank of this tensor group skips it."""
        if self._group is None or self._agreed:
            return skips
        while True:
            wish, passing = self._group.settle(Wish(skips=skips))
            if wish.skips is not None:
                return wish.skips
            if self._take_part(wish, passing, ()):
                raise OutOfStep(
                    f"Rank {self._ranks.rank} begins a batch, and others of its tensor group do "
                    "not. Give them the same batches, by trainer.data_rank."
                )

    def offer(self, weight: float, batches: int, passes: int) -> None:
        """Each of this rank's next batches takes so many forward passes, and one backward pass."""
        if self._agreed:
            return
        _, meeting = self._wait_for_turn(Wish(weight=weight, offer=batches), [passes])
        if meeting.offer.min and meeting.weight.max and meeting.rest[0].is_unanimous:
            self._make_room(meeting.weight.max)
            self._passes_promised, self._passes_run = passes, 0
            self._agree_on(int(meeting.offer.min))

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

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._stand_in.is_running:
            return
        if not self._agreed:
            self._inputs = args, kwargs
            self._wait_for_turn(Wish(forward=True))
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
        """The loss to go back from, or None if the batch does not count and has been dealt with."""
        if self._agreed:
            if self._passes_run != self._passes_promised:
                self._refuse_broken_promise()
            self._passes_run = 0
            if not weight:
                self._stand_in.backward([loss] if loss.requires_grad else [])
            self._agreed -= 1
            if not self._agreed:
                self._agree_on(0)
            return loss if weight else None
        wish, meeting = self._wait_for_turn(Wish(backward=True, weight=weight))
        outputs, self._outputs = self._outputs, []
        if not wish.weight:
            self._stand_in.backward(outputs)
            return None
        # Ranks must pass through the same blocks, and one that stands in cannot know the loss.
        link = None if meeting.weight.min else zero_from(outputs)
        return loss if link is None else loss + link

    def _wait_for_turn(self, wanted: Wish, values: Sequence[float] = ()) -> tuple[Wish, _Meeting]:
        """Stand in for others' passes until this rank's wish is next."""
        while True:
            wish, passing = self._group.settle(wanted) if self._group else (wanted, [])
            if meeting := self._take_part(wish, passing, values):
                return wish, meeting

    def _take_part(
        self, wish: Wish, passing: list[int], values: Sequence[float]
    ) -> _Meeting | None:
        """One meeting, which is returned if it grants the wish. Forward passes go first."""
        meeting = self._meet(wish, values)
        if meeting.offer.max:
            return meeting if wish.offer else None
        if meeting.lender.max:
            borrowed = self._lend_inputs(meeting, passing)
            if wish.forward:
                return meeting
            self._stand_in.forward(borrowed)
            return None
        if meeting.backward.max:
            # FSDP adds the ranks' gradients at once, so they need one reference weight.
            self._make_room(meeting.weight.max)
            if not wish.backward:
                outputs, self._outputs = self._outputs, []
                self._stand_in.backward(outputs)
                return None
        return meeting

    def _meet(self, wish: Wish, values: Sequence[float]) -> _Meeting:
        lender = self._ranks.size - self._ranks.rank if wish.forward else 0
        tallies = self._ranks.meet([lender, wish.backward, wish.weight, wish.offer, *values])
        return _Meeting(*tallies[:4], tallies[4:])  # type: ignore[call-arg,arg-type]

    def _lend_inputs(self, meeting: _Meeting, passing: list[int]) -> Any:
        """The call that a rank standing in repeats. `passing` are those of its tensor group."""
        ranks, parcel = self._ranks, [None]

        def call_of(lender: int) -> Any:
            return Call.now(self._inputs, self._device) if ranks.rank == lender else None

        if not meeting.lender.min:
            lender = ranks.size - int(meeting.lender.max)
            parcel = [call_of(lender)]
            dist.broadcast_object_list(parcel, lender, group=ranks.group)
        if self._group and len(passing) == ranks.tensor_size:
            self._group.check_inputs(self._inputs)
        elif self._group and passing:
            return self._group.share(call_of(passing[0]), passing[0])
        return parcel[0]
