"""Find where a model can be cut (wherever a single tensor crosses), and build the pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.flop_counter import FlopCounterMode

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.surgery.state import state_preserved, tensors
from coarsefine.surgery.tracing import PREFIX, trace

SHAPE_METHODS = {"size", "dim", "numel"}
SHAPE_ATTRIBUTES = {"shape", "ndim", "dtype", "device"}
FLOPS_PER_VALUE = 32
"""So many FLOPs take about as long as one value of an operation without weights."""


@dataclass(frozen=True)
class Cut:
    """A cut just after one operation, whose result is all that the later ones need."""

    name: str
    position: int
    shape: tuple[int, ...]
    """The shape of one sample's value at the cut."""
    dtype: torch.dtype
    spatial: bool = True
    """Whether it has channels and then as many axes as the samples' grid."""


@dataclass(frozen=True)
class _Link:
    """A skip connection or weight shared from operation `first` to `last`. No cut may cross it."""

    first: int
    last: int
    what: str


class Chain:
    """A model's operations in order, on the grid of `example`. Pieces share the model's tensors.

    Every piece is given the inputs after the first, so no cut has to carry those.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self._model = model
        self._trace = trace(model, example.entries[: example.input_count])
        self._ndim = example.inputs.ndim
        self.nodes: list[fx.Node] = list(self._trace.graph.nodes)
        further = self.nodes.pop(1)
        self._further = {node: node.args[1] for node in further.users}
        """The operation that picks each further input, with that input's place."""
        self.nodes = [node for node in self.nodes if node not in self._further]
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self._sizes: set[fx.Node] = set()
        for node in self.nodes:
            if self._is_size(node):
                self._sizes.add(node)
        # Two batch sizes tell which axes and sizes follow the batch.
        self._values_at_two = self._meta_values(example[[0, 1]])
        self._values_at_three = self._meta_values(example[[0, 1, 0]])
        self._links = [*self._skips(), *self._shared_tensors()]
        weighted = [p for p, node in enumerate(self.nodes) if self.tensors_at(node)] or [0]
        self._inner = range(weighted[0], weighted[-1])  # Cuts with weights on both sides.
        self.cuts = [self._cut(p) for p in self._inner if self._obstacle(p) is None]

    def find(self, name: str) -> Cut:
        """Return the cut after the named module or operation, or raise why there is none."""
        named = {
            own_name: position
            for node, position in self._positions.items()
            for own_name in self._trace.names.get(node, ())
        }
        if name not in named and name in dict(self._model.named_modules()):
            raise CoarsefineError(
                f"Cannot cut after {name}: the forward pass does not call it exactly once, or it "
                f"lies in a module that cannot be traced. {self.choices()}"
            )
        if name not in named:
            check_choice("A cut", name, [cut.name for cut in self.cuts])
        if obstacle := self._obstacle(named[name]):
            raise CoarsefineError(f"Cannot cut after {name}: {obstacle}. {self.choices()}")
        return self._cut(named[name])

    def choices(self) -> str:
        """Return a sentence that lists the possible cuts, for error messages."""
        names = [cut.name for cut in self.cuts]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
        return f"It can be cut after {', '.join(shown)}." if names else "It has no place to cut."

    def why_no_more_cuts(self) -> list[str]:
        """Return why there are no more cuts: untraceable modules, and the longest link."""
        found = [f"{k.__name__} cannot be traced ({why})" for k, why in self._trace.opaque.items()]
        longest = max(self._links, key=lambda link: link.last - link.first, default=None)
        return found + ([f"no cut can cross {longest.what}"] if longest else [])

    def pieces(self, cuts: Sequence[Cut]) -> list[nn.Module]:
        """Return modules that, called in turn with the last result and the further inputs,
        do what the model does."""
        starts = [0, *(cut.position for cut in cuts)]
        return list(map(self._piece, starts, [*starts[1:], len(self.nodes) - 1]))

    def with_current_dtypes(self, cuts: Sequence[Cut], batch: Batch) -> list[Cut]:
        """Return the cuts with the dtypes that their values have now, as under autocast."""
        values = self._meta_values(batch)
        return [replace(cut, dtype=values[self.nodes[cut.position]].dtype) for cut in cuts]

    def run(self, batch: Batch, watch: Callable[[fx.Node, Any], None]) -> Any:
        """Return the model's output, calling `watch` with each operation and its result."""

        class Watched(fx.Interpreter):
            def run_node(self, n: fx.Node) -> Any:
                result = super().run_node(n)
                watch(n, result)
                return result

        interpreter = Watched(self._trace.root, graph=self._trace.graph)
        interpreter.extra_traceback = False
        return interpreter.run(batch.inputs, batch.further_inputs)

    def counted_costs(self, batch: Batch) -> dict[fx.Node, float]:
        """Return each operation's cost on `batch` without timing it, in values computed."""
        costs: dict[fx.Node, float] = {}
        counter, counted = FlopCounterMode(display=False), 0

        def note(node: fx.Node, value: Any) -> None:
            nonlocal counted
            values = value.numel() if isinstance(value, Tensor) and node.op != "get_attr" else 0
            costs[node] = values + (counter.get_total_flops() - counted) / FLOPS_PER_VALUE
            counted = counter.get_total_flops()

        # Under no_grad, the counter fails on a layer whose input is a view of a parameter.
        with state_preserved(self._model), counter:
            self.run(batch, note)
        return costs

    def tensors_at(self, node: fx.Node) -> list[Tensor]:
        """Return the model's parameters and buffers that an operation uses."""
        root = self._trace.root
        used: list[Any] = []
        if node.op == "call_module":
            used += tensors(root.get_submodule(str(node.target))).values()
        for source in node.all_input_nodes if node not in self._sizes else []:
            if source.op == "get_attr" and str(source.target).startswith(PREFIX):
                owner, _, name = str(source.target).rpartition(".")
                used.append(getattr(root.get_submodule(owner), name))
        return [tensor for tensor in used if isinstance(tensor, Tensor)]

    def _name(self, position: int) -> str:
        return self._trace.names[self.nodes[position]][0] if position else "the input"

    def _cut(self, position: int) -> Cut:
        value = self._values_at_two[self.nodes[position]]
        spatial = value.ndim == self._ndim
        return Cut(self._name(position), position, tuple(value.shape[1:]), value.dtype, spatial)

    def _is_size(self, node: fx.Node) -> bool:
        """Return whether a value follows from shapes alone, so a later piece can compute it."""
        if node.op == "call_method" and node.target in SHAPE_METHODS:
            return True
        if node.target is getattr:
            return node.args[1] in SHAPE_ATTRIBUTES
        sources = node.all_input_nodes
        arithmetic = getattr(node.target, "__module__", "") in ("_operator", "math", "builtins")
        return arithmetic and bool(sources) and all(source in self._sizes for source in sources)

    def _meta_values(self, batch: Batch) -> dict[fx.Node, Any]:
        """Run the model. Return each operation's result as a meta tensor, a size or None."""
        values: dict[fx.Node, Any] = {}

        def note(node: fx.Node, value: Any) -> None:
            kept = value if node in self._sizes else None
            values[node] = value.to("meta") if isinstance(value, Tensor) else kept

        with state_preserved(self._model), torch.no_grad():
            self.run(batch, note)
        return values

    def _skips(self) -> list[_Link]:
        links = []
        for position, node in enumerate(self.nodes):
            last = max((self._positions[n] for n in node.users if n not in self._sizes), default=0)
            if node.op != "get_attr" and node not in self._sizes and last > position + 1:
                what = f"the skip connection from {self._name(position)} to {self._name(last)}"
                links.append(_Link(position + 1, last, what))
        return links

    def _shared_tensors(self) -> list[_Link]:
        names = {id(tensor): name for name, tensor in tensors(self._model).items()}
        users: dict[int, list[int]] = {}
        for position, node in enumerate(self.nodes):
            for tensor in self.tensors_at(node):
                users.setdefault(id(tensor), []).append(position)
        return [
            _Link(at[0], at[-1], f"the shared weight {names[key]}, which is used more than once")
            for key, at in users.items()
            if key in names and at[0] < at[-1]
        ]

    def _obstacle(self, position: int) -> str | None:
        """Return why the model cannot be cut after `position`, or None if it can."""
        if position not in self._inner:
            return "all of the weights would lie on one side"
        for link in self._links:
            if link.first <= position < link.last:
                return f"it would cross {link.what}"
        node = self.nodes[position]
        two, three = self._values_at_two[node], self._values_at_three[node]
        is_batch = isinstance(two, Tensor) and two.is_floating_point() and node.op != "get_attr"
        if not (is_batch and two.ndim > 1 and len(two) == 2 and three.shape == (3, *two.shape[1:])):
            return "its result is not one tensor of real numbers with a row for each sample"
        return None

    def _piece(self, start: int, end: int) -> nn.Module:
        """Return the operations after `start`, up to and including `end`, as a module."""
        graph = fx.Graph()
        entry = graph.placeholder("inputs")
        made = {self.nodes[start]: entry}
        made |= {node: graph.placeholder(f"further_{n}") for node, n in self._further.items()}

        def source(node: fx.Node) -> fx.Node:
            if node not in made and node.op == "get_attr":
                made[node] = graph.node_copy(node)
            elif node not in made:
                two, three = self._values_at_two[node], self._values_at_three[node]
                made[node] = graph.call_function(_size_for_batch, (two, three, entry))
            return made[node]

        for node in self.nodes[start + 1 : end + 1]:
            measures_earlier = node in self._sizes and not made.keys() >= set(node.all_input_nodes)
            if node.op != "get_attr" and not measures_earlier:
                made[node] = graph.node_copy(node, source)
        if self.nodes[end].op != "output":
            graph.output(made[self.nodes[end]])
        return fx.GraphModule(self._trace.root, graph)


def _size_for_batch(two: Any, three: Any, batch: Tensor) -> Any:
    """Return a size for `batch`, extrapolated from its values for batches of two and three."""
    if isinstance(two, tuple | list):
        return type(two)(_size_for_batch(a, b, batch) for a, b in zip(two, three, strict=True))
    return two if two == three else two + (three - two) * (len(batch) - 2)
