"""Trials on the simulator's virtual clock."""

from batchscope.engine.build import LoadedModel
from batchscope.records.tune import KNOBS, Tuned
from batchscope.workflows.tuning.engine_trials import EngineTrials
from batchscope.workflows.tuning.request import settle_tune


def trial_of(load=None, scenario=None, **engine):
    request = settle_tune(scenario, {}, load or {}, engine, None)
    trials = EngineTrials(LoadedModel(request.engine, print), request.engine, request.load, request.dataset)
    return trials.run(Tuned(**{knob: getattr(request.engine, knob) for knob in KNOBS}))
