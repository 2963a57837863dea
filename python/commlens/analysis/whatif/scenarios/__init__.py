"""The kinds of slowdown. Each is a file with a `Scenario`, and a function that finds it."""

from collections.abc import Callable, Iterator

from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios import (
    communication,
    imbalance,
    link,
    pause,
    stage,
    straggler,
)

SCENARIOS: dict[type[Scenario], Callable[[StepModel], Iterator[Scenario]]] = {
    straggler.Straggling: straggler.find,
    pause.Pauses: pause.find,
    stage.HeavyStage: stage.find,
    imbalance.Imbalance: imbalance.find,
    link.SlowLink: link.find,
    communication.ExposedCommunication: communication.find,
}
"""A kind that is about compute is looked for with those above it fixed."""
