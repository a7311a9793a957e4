"""Finding gradients that no update would apply."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from .._compat.torch_optim import version_of
from ..core.errors import first_few
from ..distributed.dtensor import local
from ..errors import TrainingError


class UnusedGradients:
    """Watches the parameters that no optimizer of the trainer has.

    A program may step them itself. So one is refused only if, after a whole update with its
    callbacks, it still has its gradient.
    """

    def __init__(self) -> None:
        self.is_due_to_trace = True
        """The next loss is searched for parameters that are no part of the model."""
        self._watched: dict[Tensor, str] = {}
        self._marked: list[tuple[Tensor, Tensor | None, int]] = []

    def watch(self, model: Mapping[str, Tensor], optimized: Sequence[Tensor]) -> None:
        ours = set(optimized)
        self._watched = {parameter: n for n, parameter in model.items() if parameter not in ours}
        self.is_due_to_trace = True

    def trace(self, loss: Tensor, optimized: Sequence[Tensor]) -> None:
        self.is_due_to_trace, ours = False, set(optimized)
        for leaf in _leaves(loss):
            if isinstance(leaf, nn.Parameter) and leaf not in ours and leaf not in self._watched:
                self._watched[leaf] = f"a parameter of shape {tuple(leaf.shape)} outside the model"

    def check(self, optimized: Callable[[], Sequence[Tensor]]) -> None:
        """Between updates."""
        if not self._watched:
            return
        unused = [p for p in self._watched if p.grad is not None and p.requires_grad]
        if not unused:
            return
        ours = set(optimized())  # a callback may have added a group since
        if names := [self._watched[parameter] for parameter in unused if parameter not in ours]:
            raise TrainingError(
                f"No optimizer has {first_few(names)}, whose gradients go unused. To train them, "
                "make them part of the model and of its optimizer; otherwise freeze them with "
                "requires_grad_(False). If you step them yourself, clear their gradients after."
            )

    def mark(self, optimized: Sequence[Tensor]) -> None:
        """These gradients have been applied, and stay only for callbacks to read."""
        self._marked = [(p, p.grad, version_of(p.grad)) for p in optimized]

    def have_grown(self) -> bool:
        """Whether a backward pass has added to them since."""
        for parameter, before, version in self._marked:
            now = parameter.grad
            if now is None or (now is before and version_of(now) == version):
                continue
            if local(now).to_dense().any():  # else they have only been cleared
                return True
        return False

    def forget_mark(self) -> None:
        self._marked = []


def _leaves(loss: Tensor) -> list[Tensor]:
    seen, waiting, leaves = set(), [loss.grad_fn], []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves.append(leaf)
    return leaves
