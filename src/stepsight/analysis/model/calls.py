"""The calls of torch's operators as a tree, and what it says of each: its pass, its layer and whose work it does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.intervals import Intervals, covering
from stepsight.analysis.model.flops import is_matrix_operator
from stepsight.readers.nesting import NONE, Nesting, Positions, is_true_at, look_up
from stepsight.readers.operators import OPTIMIZER_STEP
from stepsight.readers.tables import UNKNOWN, Capture, rows_named

_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_COMPILED_REGION = "Torch-Compiled Region"
# torch records these as it does operators, but they only stand around some.
_NOT_OPERATORS = (_BACKWARD_NODE, "Optimizer.", "## ", _COMPILED_REGION, "TorchDynamo ")


class OperatorCalls:
    """A capture's calls of operators. A call is given by its position in `rows`.

    Attributes:
        layer_names: The names to which `layers_at` gives indexes.
        is_backward: Whether each call is in the backward pass.
        is_recomputed: Whether each call repeats forward work in the backward pass, as checkpointing does.
        owners: For each call, the matrix operator whose work it is a part of, if any.
    """

    def __init__(self, capture: Capture) -> None:
        self.operators, self._ranges = capture.operators, capture.ranges[capture.ranges["own"]]
        self._tree = Nesting(capture.operator_calls)
        self.rows = self._tree.spans
        self._is_node = self._named(lambda name: name.startswith(_BACKWARD_NODE))
        self._nodes = self._tree.nearest(self._is_node)
        self.is_backward = self._nodes != NONE
        self.is_recomputed = self._tree.nearest(self._repeats_forward_call()) != NONE
        self.owners = self._tree.outermost(self._named(is_matrix_operator))

        self._layers = Nesting(self._ranges[rows_named(self._ranges, lambda name: name.startswith(markers.LAYER))])
        self._layer_of_range, labels = pd.factorize(self._layers.spans["name"])
        self.layer_names = [label.removeprefix(markers.LAYER) for label in labels]
        self._layer_of_node = self._join_nodes_to_layers()

    @property
    def ran_compiled_code(self) -> bool:
        return any(operator.name.startswith(_COMPILED_REGION) for operator in self.operators)

    def launching(self, kernels: pd.DataFrame) -> Positions:
        """The innermost call around each kernel's launch."""
        ids = self.rows.loc[self.rows["id"] != UNKNOWN, "id"].drop_duplicates()
        return look_up(ids.index.to_numpy(), pd.Index(ids).get_indexer(pd.Index(kernels["operator_id"])))

    def operators_at(self, calls: Positions) -> NDArray[np.int64]:
        """As indexes of `operators`."""
        is_operator = self._named(lambda name: not name.startswith(_NOT_OPERATORS))
        return look_up(np.where(is_operator, self.rows["operator"], NONE), calls)

    def own_times(self) -> NDArray[np.int64]:
        """Each call's time on the CPU, less that of the calls inside it."""
        times = (self.rows["end"] - self.rows["start"]).to_numpy()
        own, has_parent = times.copy(), self._tree.parents != NONE
        np.subtract.at(own, self._tree.parents[has_parent], times[has_parent])
        return np.maximum(own, 0)

    def hands_work_on(self) -> NDArray[np.bool_]:
        """Whether each call leaves its arithmetic to a matrix operator inside it, as `aten::linear` does."""
        return self._tree.encloses(self.owners != NONE)

    def layers_at(self, points: pd.DataFrame, calls: Positions) -> NDArray[np.int64]:
        """The layer of work that was `launched` in some calls.

        In the backward pass it is that of the forward operator, unless checkpointing is running a layer again.
        """
        ranges, nodes = self._layers.around(points, "launched"), look_up(self._nodes, calls)
        range_starts = look_up(self._layers.spans["start"].to_numpy(), ranges)
        runs_again = (ranges != NONE) & (range_starts >= look_up(self.rows["start"].to_numpy(), nodes))
        from_node = (nodes != NONE) & ~runs_again
        return np.where(from_node, look_up(self._layer_of_node, nodes), look_up(self._layer_of_range, ranges))

    def optimizer_times(self) -> dict[int, Intervals]:
        """By process. An optimizer that is given a closure runs the passes first, which are not its own."""
        steps = self.rows[self._named(lambda name: name.startswith(OPTIMIZER_STEP))].sort_values("end")
        passes = self.rows.loc[self._is_node, ["process", "end"]].sort_values("end")
        after = pd.merge_asof(steps, passes.assign(passes_end=passes["end"]), on="end", by="process")
        after["start"] = after["start"].where(~(after["passes_end"] > after["start"]), after["passes_end"])
        spans = pd.concat([after, self._ranges[self._ranges["name"] == markers.OPTIMIZER]])
        return {int(process): covering(spans[spans["process"] == process]) for process in spans["process"].unique()}

    def _repeats_forward_call(self) -> NDArray[np.bool_]:
        """Whether each call repeats a forward operator in the backward pass. Autograd numbers such a call."""
        is_numbered = (self.rows["sequence"] != UNKNOWN).to_numpy()
        inputs = pd.factorize(pd.Series([each[:2] for each in self.operators], dtype=object))[0][self.rows["operator"]]
        return np.asarray(self.is_backward & is_numbered & np.isin(inputs, inputs[~self.is_backward]))

    def _named(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        passed = set(filter(test, {operator.name for operator in self.operators}))
        return np.array([each.name in passed for each in self.operators], dtype=bool)[self.rows["operator"]]

    def _join_nodes_to_layers(self) -> NDArray[np.int64]:
        """For each node of the backward pass, the layer of the last forward operator that had its sequence number.

        Each thread counts for itself. So what reentrant checkpointing runs inside a node is joined separately.
        """
        layers, parents = np.full(len(self.rows), NONE), self._tree.parents
        if not self.layer_names:
            return layers
        is_function = is_true_at(self._is_node, parents)  # The node's own, which nsys numbers.
        is_function &= ~self._named(lambda name: name.startswith("aten::"))
        is_numbered = (self.rows["sequence"] != UNKNOWN).to_numpy()
        rows = self.rows.assign(
            node=self._nodes, layer=look_up(self._layer_of_range, self._layers.around(self.rows, "start"))
        )
        forward = rows[is_numbered & ~is_function & ~self._is_node].assign(is_nested=lambda each: each["node"] != NONE)
        backward = rows[is_numbered & is_function]
        backward = backward.assign(is_nested=look_up(self._nodes, parents[backward["node"]]) != NONE)
        keys = ["process", "sequence", "is_nested"]
        joined = pd.merge_asof(
            backward[[*keys, "start", "node"]].sort_values("start"),
            forward[[*keys, "start", "layer"]].sort_values("start", kind="stable"),
            on="start",
            by=keys,
        )
        layers[joined["node"]] = joined["layer"].fillna(NONE)
        # A parameter's gradient is stored right after the node that made it, by a node that has no number.
        nodes = np.flatnonzero(self._is_node)
        stores = self._named(lambda name: name.endswith("AccumulateGrad"))[nodes]
        layers[nodes] = pd.Series(layers[nodes]).mask(stores).ffill().fillna(NONE)
        return layers
