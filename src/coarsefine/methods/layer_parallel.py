"""The model cut into stages that train at the same time, one on each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

from coarsefine.config.checks import integer_from
from coarsefine.config.options import Options, names_of, option
from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_positive
from coarsefine.grids.level import Level
from coarsefine.methods.plain import Plain
from coarsefine.methods.progressive import Progressive
from coarsefine.planning.probe import Probe
from coarsefine.plans import Coupling, Pipeline, Plan, Stage

COUPLINGS = ("streaming", "penalty", "augmented-lagrangian")
STORED_SERIAL = 0.35
"""The default share of serial training, with stored variables or a filter."""
POOR_BALANCE = 0.7
"""Cuts that promise less than this share of a speed-up of one for each stage get a warning."""


def _check_share(name: str, value: Any) -> float:
    if value != 0 and check_positive(name, value) > 1:
        raise CoarsefineError(f"{name} is a share, from 0 to 1; got {value}.")
    return float(value)


def _check_cuts(name: str, value: Any) -> tuple[str, ...]:
    # A config file reads the name of a Sequential's child as a number.
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


def _check_progressive(name: str, value: Any) -> bool | Progressive:
    if isinstance(value, Mapping):
        for key in value:
            check_choice(f"An option of {name}", key, names_of(Progressive))
        return Progressive(**value)
    if not isinstance(value, bool | Progressive):
        raise CoarsefineError(f"{name} must be True, False or a Progressive; got {value!r}.")
    return Progressive() if value is True else value


@dataclass(frozen=True)
class LayerParallel(Options):
    """Cuts the model where a single tensor crosses, and trains each stage on a rank of its own.

    Args:
        coupling: "streaming" sends each batch on and applies its gradient a little late.
            "penalty" and "augmented-lagrangian" store what each sample gives at each cut.
        stages: By default one for each rank. A single rank runs two in turn. With a multiple of
            so many ranks, copies of the pipeline divide each batch.
        cuts: The modules after which to cut, by name. By default the stages get equal time.
        progressive: True, or a `Progressive`, to train coarse to fine. Each level is balanced anew.
        serial: The share of the budget for ordinary backpropagation. By default none under
            "streaming" with no filter, and otherwise 0.35.
        serial_first: How much of that comes at the start, from 0 to 1.
        alternations: How many parallel phases there are, each with a serial one after it.
        downsample: How many times coarser, along each axis, a tensor is made to cross a cut.
        beta: The penalty's weight, in units in which a first step on λ moves it by 1 / beta of
            its size.
        eta: The step on λ, in units of 1 / 2β. At 1 it goes to the minimum of its local model.
        delay: Under "streaming", the steps by which a gradient is late for each stage below.
            By default 2 for two stages, and 1 for more.
        link_gbps: The speed of the links between ranks in Gbit/s, for balancing and projecting.
    """

    coupling: Literal["streaming", "penalty", "augmented-lagrangian"] = "streaming"
    _: KW_ONLY
    stages: int | None = option(None, check=integer_from(2))
    cuts: Sequence[str] | None = option(None, check=_check_cuts)
    progressive: bool | Progressive | Mapping[str, Any] = option(False, check=_check_progressive)
    serial: float | None = option(None, check=_check_share)
    serial_first: float = option(0.5, check=_check_share)
    alternations: int = option(1, check=check_integer)
    downsample: float = option(1.0, check=check_positive)
    beta: float = option(1.0, check=check_positive)
    eta: float = option(1.0, check=check_positive)
    delay: int | None = option(None, check=check_integer)
    link_gbps: float = option(10.0, check=check_positive)

    def __post_init__(self) -> None:
        check_choice("coupling", self.coupling, COUPLINGS)
        super().__post_init__()
        if self.downsample < 1:
            raise CoarsefineError(f"downsample must be 1 or more; got {self.downsample}.")
        if self.eta >= 2:
            raise CoarsefineError(f"eta must be below 2, or λ grows for ever; got {self.eta}.")
        if self.serial is None:
            is_exact = self.coupling == "streaming" and self.downsample == 1
            object.__setattr__(self, "serial", 0.0 if is_exact else STORED_SERIAL)
        if self.cuts is not None:
            if not self.cuts or self.stages not in (None, len(self.cuts) + 1):
                raise CoarsefineError(
                    f"cuts must name one module fewer than there are stages; got {list(self.cuts)}."
                )
            object.__setattr__(self, "stages", len(self.cuts) + 1)
        self._refuse_unused_options()

    def plan(self, probe: Probe) -> Plan:
        ranks = probe.all_ranks
        count = self.stages or max(2, ranks)
        if ranks > count:
            probe.reasons.append(f"{ranks // count} copies of the pipeline divide each batch.")
        if ranks == 1:
            probe.warnings.append(
                f"One process runs the {count} stages in turn, which saves no time. Start a rank "
                f"for each, with torchrun or --workers {count}."
            )
        schedule = self.progressive if isinstance(self.progressive, Progressive) else Plain()
        plan = []
        levels = schedule.plan(probe)
        edges = pairwise([0, *accumulate(stage.share for stage in levels)])
        for stage, (start, end) in zip(levels, edges, strict=True):
            pipeline = self._pipeline(probe, stage.level, count)
            for coupling, first, last in self._phases():
                if (share := min(end, last) - max(start, first)) > 1e-9:
                    # The joined network has no filter, so the serial phases correct for that too.
                    filtered = self.downsample if coupling != "serial" else 1.0
                    coupled = replace(pipeline, coupling=coupling, downsample=filtered)
                    plan.append(replace(stage, share=share, pipeline=coupled))
        if any(_is_too_short(probe, stage) for stage in plan):
            probe.warnings.append(
                f"A parallel phase is shorter than {count} epochs. Stored variables pass the "
                "gradient up by one stage an epoch, so the first stage hardly trains in it. Use "
                "a longer budget, fewer phases or the streaming coupling."
            )
        return Plan(plan)

    def _refuse_unused_options(self) -> None:
        streams = self.coupling == "streaming"
        unused = dict.fromkeys(("beta", "eta") if streams else ("delay",), "another coupling")
        if not self.serial:
            unused |= dict.fromkeys(("serial_first", "alternations"), "a serial share")
        for name, needed in unused.items():
            if getattr(self, name) != getattr(LayerParallel, name):
                raise CoarsefineError(
                    f"{name} has no effect here. Choose {needed}, or leave it out."
                )

    def _phases(self) -> list[tuple[Coupling, float, float]]:
        """Return each phase's coupling, and the budget shares at which it starts and ends."""
        serial = self.serial or 0.0
        turns = self.alternations
        if serial in (0, 1):
            return [("serial" if serial else self.coupling, 0, 1)]
        first = serial * self.serial_first
        shares = [first, *[(1 - serial) / turns, (serial - first) / turns] * turns]
        spans = enumerate(pairwise([0, *accumulate(shares)]))
        return [(self.coupling if n % 2 else "serial", start, end) for n, (start, end) in spans]

    def _pipeline(self, probe: Probe, level: Level, count: int) -> Pipeline:
        """Return the model cut into `count` pipeline stages, balanced for `level`."""
        profile = probe.profile(level)
        chain = profile.chain
        cuts = sorted({chain.find(name) for name in self.cuts or ()}, key=lambda cut: cut.position)
        if self.cuts and len(cuts) < len(self.cuts):
            raise CoarsefineError(f"Two of the cuts {list(self.cuts)} are at one place. Move one.")
        why = "; ".join(chain.why_no_more_cuts())
        if len(chain.cuts) < count - 1:
            because = f": {why}" if why else ""
            raise CoarsefineError(
                f"The model cannot be cut into {count} stages{because}. "
                f"{chain.choices()} Use fewer stages, or another method, which is data-parallel."
            )
        costs = profile.costs(self.downsample, self.link_gbps)
        basis = profile.counts() if probe.is_short(level) else costs
        cuts = cuts or basis.best(count)
        if level == probe.full and (gain := basis.speedup(cuts)) < POOR_BALANCE * count:
            because = "" if self.cuts or not why else f", since {why}"
            probe.warnings.append(
                f"The {count} stages are uneven or send much, and promise a speed-up of only "
                f"{gain:.1f}×{because}. Another method, which is data-parallel, may be faster."
            )
        pipeline = Pipeline(
            cuts=tuple(cut.name for cut in cuts),
            coupling=self.coupling,
            downsample=self.downsample,
            beta=self.beta,
            eta=self.eta,
            # A second step of slack absorbs uneven steps, but over many stages it costs accuracy.
            delay=self.delay or (2 if count == 2 else 1),
            layer_seconds=sum(costs.segments),
            projected=costs.speedup(cuts),
            projection=tuple(costs.projection()),
        )
        if pipeline.stores_variables and self.serial != 1:
            profile.check_storable(pipeline)
        return pipeline


def _is_too_short(probe: Probe, stage: Stage) -> bool:
    """Return whether a stage with stored variables has fewer epochs than pipeline stages."""
    if stage.pipeline is None or not stage.pipeline.stores_variables:
        return False
    steps: float | None = probe.budget.steps(probe.epoch_size, stage.batch_size)
    if not steps:  # The budget is in seconds.
        steps = probe.budget.amount * stage.pipeline.projected / stage.pipeline.layer_seconds
    return steps * stage.share * stage.batch_size < stage.pipeline.size * probe.epoch_size
