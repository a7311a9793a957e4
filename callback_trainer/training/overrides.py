"""What a trainer's subclass and callbacks have changed, worked out once for each plan."""

from dataclasses import dataclass

from ..core.plan import Plan
from ..core.wrapper import is_overridden


@dataclass(frozen=True, slots=True)
class Overrides:
    """All that the loop asks about the user's code. Each true answer costs a fast path."""

    plan: Plan
    """The callbacks that this record describes."""
    stages: frozenset[str]
    """The stages for which the class has methods of its own."""
    may_skip_update: bool
    """A callback sees the gradients before the optimizer does, and may change or drop them."""
    may_recompute: bool
    """Something may call `recompute_gradients`, so a window's batches are kept."""
    may_set_flags: bool
    """Code runs after a window's last collective, so the ranks must compare flags once more."""
    acts_after_backward: bool
    """Code may read this rank's own gradients, so they are not sent during the backward pass."""
    acts_after_update: bool
    """A callback runs while the applied gradients are still there, and could add to them."""
    may_call_model: bool
    """The number of passes in a step is not known, so shards agree before each."""
    may_skip_batches: bool
    """The number of steps in a window is not known, so shards agree before each."""
    prepares_steps: bool
    prepares_epochs: bool
    prepares_evaluations: bool
    chooses_optimizers: bool
    uses_collected: bool

    @classmethod
    def of(cls, trainer_class: type, plan: Plan) -> "Overrides":
        stages = frozenset(s.method for s in plan.stages if is_overridden(trainer_class, s.method))

        def listens(stage: str, kinds: str = "pre around post", acting: bool = False) -> bool:
            events = plan.events_that_may_act if acting else plan.events_in_use
            return any(f"{kind}-{stage.replace('_', '-')}" in events for kind in kinds.split())

        def changes(stage: str, kinds: str = "pre around post", acting: bool = False) -> bool:
            return stage in stages or listens(stage, kinds, acting)

        return cls(
            plan=plan,
            stages=stages,
            may_skip_update=listens("optimizer_step", "pre around"),
            may_recompute=changes("optimizer_step", "pre around"),
            may_set_flags=(
                "epoch" in stages or changes("optimizer_step") or changes("step", "around post")
            ),
            acts_after_backward=changes("backward", "around post", acting=True),
            acts_after_update=listens("optimizer_step", "around post"),
            may_call_model=(
                "step" in stages
                or changes("backward", acting=True)
                or listens("loss", acting=True)
                or not _declares_model_calls(trainer_class)
            ),
            may_skip_batches=bool(stages & {"train", "epoch"}) or listens("step", acting=True),
            prepares_steps=changes("step", "pre around"),
            prepares_epochs=changes("epoch", "pre around"),
            prepares_evaluations=changes("evaluate", "pre around"),
            chooses_optimizers=changes("active_optimizers"),
            uses_collected=changes("compute_metrics"),
        )

    def costs(self, has_peers: bool, is_sharded: bool) -> list[str]:
        """The fast paths that are off, in words."""
        found = {
            "each window's batches are kept": self.may_recompute,
            "the processes agree before each update": has_peers and self.may_skip_update,
            "the processes agree after each update": has_peers and self.may_set_flags,
            "gradients are sent after the backward pass": has_peers and self.acts_after_backward,
            "shards agree before each pass": is_sharded and self.may_call_model,
            "shards agree before each batch": is_sharded and self.may_skip_batches,
        }
        return [cost for cost, applies in found.items() if applies]


def _declares_model_calls(trainer_class: type) -> bool:
    """A class that changes `loss` must define `model_calls_per_batch` anew."""
    for cls in trainer_class.__mro__:
        if "model_calls_per_batch" in vars(cls):
            return True
        if "loss" in vars(cls):
            break
    return False
