"""Times a step at each level, as briefly as the budget asks, and leaves the model as it is."""

import math
from functools import cached_property, partial

from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.estimators.one_level import example_term
from coarsefine.executors.fast_path import DeviceLostError
from coarsefine.executors.graphs import may_record_passes, recorded, replaying, wants_graphs
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.optim.updater import can_be_recorded
from coarsefine.planning.batch_size import check_batch_size
from coarsefine.plans import Stage
from coarsefine.runtime.clock import seconds_of
from coarsefine.runtime.devices import to_device
from coarsefine.tasks.problem import Problem

TIMING_SHARE = 0.002
"""A step is timed again, up to three passes, until it has taken this share of a timed budget."""
LONG_STEP, FEWEST_TIMED = 0.2, 4
TRUSTED_FIRST_PASS = 20
"""The first pass also builds kernels. On a CPU it will do if it is this many times too long."""
SLOW_SAMPLE, SLOW_SHARE, STAND_IN_SECONDS = 0.025, 0.003, 0.1
"""If a sample takes this long on a CPU, and a pass this share of the budget, only one pass is timed
at full resolution. Settings are compared on a stand-in, and other levels' times are counted."""
WHOLE_PASS_SHARE = 0.02
CUT_SAMPLES, GATHERED_SAMPLES, MADE_VALUES = 32, 256, 2**24
"""The making of a batch is timed on up to so many windows, or so many whole samples, which are far
quicker to make. Together they have up to about so many values."""
LAUNCH_BOUND = 0.05
"""On a GPU, a pass of under so many seconds may be mostly launches, which a graph saves."""


class StepTimer:
    def __init__(
        self,
        replica: Replica,
        problem: Problem,
        stored: Batch,
        batch_size: int,
        work: dict[Level, float],
        exchange_seconds: float,
    ) -> None:
        """`stored` is this rank's pass. The probe fills in `work`, full resolution first."""
        self._replica, self._problem, self._budget = replica, problem, problem.config.budget
        self._stored, self._batch_size, self.work = stored, batch_size, work
        self._exchange_seconds = exchange_seconds
        self._group, self._on_cpu = problem.group, problem.device.type == "cpu"
        self.trial_batch = stored[
            : min(2, batch_size // problem.config.accumulate // self._group.size)
        ]
        """Enough samples to find out whether a step works."""
        whole_run = Stage(Level(stored.grid), 1, batch_size)
        self._has_graphs = wants_graphs(replica, problem, whole_run)
        may_record = self._has_graphs and may_record_passes(replica, whole_run, self._group.size)
        self._can_replay: bool | None = None if may_record else False
        """Unknown until the first try. A later failure is of one batch, as for lack of memory."""
        self.seconds: dict[Level, float] = {}
        self._making: dict[Level, float] = {}
        self._seconds_per_value: float | None = None
        self.is_slow = (
            self._budget.timed
            and self._on_cpu
            and replica.sample_seconds > SLOW_SAMPLE
            and replica.sample_seconds * len(stored) > SLOW_SHARE * self._budget.amount
        )

    def factor_to_time(self) -> int:
        """Return how many times coarser a slow model's stand-in should be: 2, or else 4."""
        seconds = self._replica.sample_seconds * len(self.trial_batch)
        return 2 if seconds / 2 ** len(self._stored.grid) <= STAND_IN_SECONDS else 4

    def step_seconds(self, level: Level) -> float:
        """Return the seconds of one pass at `level`. It is timed only once."""
        full = next(iter(self.work))
        if self.is_slow and level.window is None and full in self.seconds:
            return self.seconds[full] * self.work[level] / self.work[full]
        return self.seconds.get(level) or self.time(level)

    def pass_seconds(self, level: Level) -> float:
        """Return the seconds of a pass, with its loading and its part of the ranks' exchange."""
        return self.with_waiting(self.step_seconds(level))

    def whole_step_seconds(self, level: Level) -> float:
        """Return the seconds of a step of the usual size: its passes, its batch and its update."""
        passes = self._problem.config.accumulate
        samples = self._group.largest_shard(self._batch_size) if level.window else None
        making = self.making_seconds(level) * (samples or passes * len(self._stored))
        computing = self.pass_seconds(level) * (1 if level.window else passes)
        return computing + making + self.update_seconds

    def making_seconds(self, level: Level) -> float:
        """Return how long it takes to gather or cut out a sample and bring it to an accelerator.

        That is timed as training will do it: from the cached level, or from data on the device.
        On a CPU it is slight beside the pass, and is not timed.
        """
        problem, train = self._problem, self._problem.train
        if self._on_cpu or train.makes_own_batches or train.reloads_samples:
            return 0.0
        if level not in self._making:
            is_cut = level.window is not None or train.patch is not None
            read = self._stored.inputs.shape[1:2] + (level.shape if is_cut else self._stored.grid)
            most = CUT_SAMPLES if is_cut else GATHERED_SAMPLES
            count = min(most, max(2, MADE_VALUES // math.prod(read)))
            make = train.rehearsal(level, count, problem.move_data)
            move = partial(to_device, device=problem.device)
            self._making[level] = seconds_of(lambda: make().map(move), problem.device, 3) / count
        return self._making[level]

    @cached_property
    def loading_seconds(self) -> float:
        """How long a pass's samples take to load, where no cache can spare them that."""
        train = self._problem.train
        takes_all = train.makes_own_batches and train.replicas == 1
        return train.loading_seconds() * len(self._stored) * (self._group.size if takes_all else 1)

    def with_waiting(self, computing: float) -> float:
        """Return the seconds of a pass that takes so long to compute."""
        seconds = computing + self._exchange_seconds / self._problem.config.accumulate
        if self._problem.train.loads_in_background:
            return max(seconds, self.loading_seconds)
        return seconds + self.loading_seconds

    @cached_property
    def update_seconds(self) -> float:
        """Those of the optimizer's step, which no pass includes."""
        return self.time_update()

    def time_update(self) -> float:
        """Time the optimizer's step anew, as training will launch it."""
        replica = self._replica
        if self._has_graphs and can_be_recorded(replica.optimizer):
            return replica.time_update(partial(recorded, device=replica.device))
        return replica.time_update()

    def time(self, level: Level, passes: int = 3) -> float:
        """Time a pass at `level` anew, and return its seconds."""
        count = self._samples_to_time(level)
        seconds = self._seconds_of(self._stored[:count], level, passes)
        self.seconds[level] = seconds * len(self._stored) / count
        return self.seconds[level]

    def stage_seconds(self, stage: Stage, passes: int = 1) -> float:
        """Return the seconds of a stage's step, with its own batch size and trained layers.

        With one pass it only shows that the step works, so no graph is recorded.
        """
        size, stored = stage.batch_size, self._stored
        replays = passes > 1 and wants_graphs(self._replica, self._problem, stage)
        replays = replays and may_record_passes(self._replica, stage, self._group.size)
        check_batch_size(self._problem, size)
        if stage.level.window is None:
            stored = self._problem.train.peek(self._group.largest_shard(size))
        self._replica.set_step(size, self._group.size, stage.trained_tensors)
        try:
            term = example_term(self._problem, stored, stage.level, self._group.largest_shard(size))
            return self._timed(term, passes, replays)
        except DeviceLostError:
            raise
        except Exception as error:
            raise CoarsefineError(
                f"A step of {size} samples fails at {format_shape(stage.level.shape)}: "
                f"{describe(error)}. Give that level another batch size."
            ) from error
        finally:
            self._replica.set_step(self._batch_size, self._group.size)

    def repeated_seconds(self, level: Level, size: int) -> float:
        """Return the seconds of a step on `size` samples, made up of those that are at hand."""
        count = self._group.largest_shard(size)
        term = example_term(self._problem, self._stored, level, count)
        return self._timed(term._replace(batch=term.batch.repeated(count)), 2)

    def float32_slowdown(self, level: Level) -> float:
        """Return how many times as long a forward pass takes in float32, as when calibrating."""
        replica, windows = self._replica, self._group.largest_shard(self._batch_size)
        batch = example_term(self._problem, self._stored, level, windows).batch
        batch = batch[: replica.samples_with_room(len(batch), batch.grid)]
        with replica.trial_step(level, no_grad=True):
            exact, rounded = (
                seconds_of(partial(replica.forward, batch, level, training), replica.device, 2)
                for training in (False, True)
            )
        return max(1.0, exact / rounded)

    def affordable_passes(self, level: Level) -> int:
        """Return how often to repeat a step whose layers are to be timed."""
        if not self._budget.timed:
            return 3
        return min(3, math.ceil(2 * TIMING_SHARE * self._budget.amount / self.step_seconds(level)))

    def note_first_step(self, level: Level, seconds: float) -> None:
        """Keep the time of a step on `trial_batch`, if it is too long to repeat warm."""
        is_whole = len(self.trial_batch) == len(self._stored) and level.window is None
        if is_whole and self.work and seconds > LONG_STEP and self._on_cpu:
            self.seconds[level] = seconds

    def run_whole_batch(self, level: Level) -> None:
        """Make sure that a whole pass has run at `level`, and that the level is timed.

        A slow model gets part of a pass, if its whole budget is only a few dozen of them.
        """
        if self.is_slow:
            affordable = int(WHOLE_PASS_SHARE * self._budget.amount / self._replica.sample_seconds)
            some = self._stored[: max(len(self.trial_batch), affordable)]
            self.seconds[level] = self._seconds_of(some, level, 1) * len(self._stored) / len(some)
        elif self._samples_to_time(level) < len(self._stored):
            self._seconds_of(self._stored, level, passes=1)
        if level not in self.seconds:
            self.time(level, passes=3 if self._budget.timed else 1)

    def _samples_to_time(self, level: Level) -> int:
        # A long step on the CPU is in proportion to its samples, so a few of them will do.
        whole = len(self._stored)
        if self.is_slow and level.window is None:
            part = self.work[level] / next(iter(self.work.values()))
            count = int(STAND_IN_SECONDS / (part * self._replica.sample_seconds))
            return min(whole, max(len(self.trial_batch), count))
        if not (self._budget.timed and self._on_cpu) or level.window or whole <= 2 * FEWEST_TIMED:
            return whole
        if self._seconds_per_value is None:
            full = next(iter(self.work))
            seconds = self._seconds_of(self.trial_batch, full, passes=1)
            self._seconds_per_value = seconds / len(self.trial_batch) / self.work[full]
        allowed = max(LONG_STEP, TIMING_SHARE * self._budget.amount)
        per_sample = max(self._seconds_per_value * self.work[level], 1e-9)
        count = max(FEWEST_TIMED, int(allowed / per_sample))
        return count if count < whole / 2 else whole

    def _seconds_of(self, stored: Batch, level: Level, passes: int) -> float:
        windows = self._group.largest_shard(self._batch_size)
        return self._timed(example_term(self._problem, stored, level, windows), passes)

    def _timed(self, term: Term, passes: int, may_replay: bool = True) -> float:
        replica = self._replica
        allowed = self._budget.amount * TIMING_SHARE if self._budget.timed else math.inf
        with replica.trial_step(term.level):
            if not self._on_cpu:  # The first pass on a shape also loads its kernels.
                replica.time_gradient([term])
            times = [replica.time_gradient([term])]
            if self._on_cpu and times[0] > TRUSTED_FIRST_PASS * allowed:
                return times[0]
            while len(times) < passes and (len(times) == 1 or sum(times) <= allowed):
                times.append(replica.time_gradient([term]))
            if self._can_replay is not False and may_replay and min(times) < LAUNCH_BOUND:
                with replaying(replica, term) as is_replayed:
                    self._can_replay = self._can_replay or is_replayed
                    times += [replica.time_gradient([term]) for _ in range(2)]
        return min(times)
