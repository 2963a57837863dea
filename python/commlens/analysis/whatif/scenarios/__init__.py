"""The slowdowns. Each is a file with a `Scenario`, and a function that finds it."""

from collections.abc import Callable, Iterator

from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios import (
    bubble,
    communication,
    growth,
    hot_expert,
    imbalance,
    link,
    loading,
    pause,
    redundant,
    stage,
    straggler,
    tensor_parallel,
)

SCENARIOS: dict[type[Scenario], Callable[[StepModel], Iterator[Scenario]]] = {
    hot_expert.HotExpert: hot_expert.find,
    straggler.Straggling: straggler.find,
    growth.Growth: growth.find,
    pause.Pauses: pause.find,
    loading.SlowLoading: loading.find,
    stage.HeavyStage: stage.find,
    imbalance.Imbalance: imbalance.find,
    link.SlowLink: link.find,
    redundant.RepeatedReductions: redundant.find,
    tensor_parallel.CostlyTensorParallelism: tensor_parallel.find,
    communication.ExposedCommunication: communication.find,
    bubble.Bubble: bubble.find,
}
"""Each is looked for with the work, and without the ops, that those above it have fixed."""
