"""Finds each rival's fastest setting that keeps the memory limit, by measurement.

The search is best-first. It starts each kind from a sensible setting, and then tries the untried neighbours of
the best that it has measured. A kind gets the more trials the closer it is to the lead. The best few then run in turns.
"""

import math
import time
from dataclasses import dataclass, replace

from torch import nn

from benchmarks.slow_network.contenders import EmbeddingSplit, Kind, Setting
from benchmarks.slow_network.pipeline_guesses import guess_pipelines
from benchmarks.slow_network.pipeline_rivals import SCHEDULES
from benchmarks.slow_network.turns import in_turns, trial
from shardplan.runtime.local_ranks import RankError

SECONDS = 35
"""For one job. One under a limit gets twice as long, as its trials also measure memory."""
TRIALS_A_SECOND = 2.5  # at most, so that a job with short steps ends sooner
HANDICAP = 0.04  # what each trial adds to its kind's time, when the next kind is chosen
PLAYOFF, PLAYOFF_ROUNDS = 6, 5
GUESSED_CUTS = 4


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int


class Tuning:
    def __init__(self, job, guesses):
        self.job, self.measured = job, {}
        self.guessed = sorted(guesses, key=lambda setting: self.score(Measured(*guesses[setting])))
        self._pipelines = set(guesses)
        self._has_embedding = isinstance(job.example[0].first, nn.Embedding)

    def fits(self, measured):
        return measured.peak_bytes <= (self.job.memory_limit or 0) and math.isfinite(measured.seconds)

    def score(self, measured, strictness=3):
        """A fast setting that is a little over the limit is still worth a look, as a neighbour may keep it."""
        over = measured.peak_bytes / (self.job.memory_limit or math.inf)
        return measured.seconds * (1.1 * over**strictness if over > 1 else 1)

    def ranking(self):
        """The settings that fit, fastest first."""
        fitting = [setting for setting, measured in self.measured.items() if self.fits(measured)]
        return sorted(fitting, key=lambda setting: self.measured[setting].seconds)

    def seeds(self):
        pipelines = {setting.kind: setting for setting in reversed(self.guessed)}
        embedding = EmbeddingSplit.WIDTH if self._has_embedding else EmbeddingSplit.NONE
        others = [Setting(Kind.DDP), Setting(Kind.FSDP), Setting(Kind.TP, embedding=embedding)]
        for blocks in dict.fromkeys([self.job.blocks, (self.job.blocks + 1) // 2]):
            others.append(Setting(Kind.HYBRID, embedding=embedding, data_blocks=blocks))
        if self.job.memory_limit:
            others = [replace(each, micro_batches=self._counts(each)[-2:][0]) for each in others]
            others[0] = replace(others[0], zero=True)
            others[1] = replace(others[1], reshard_after_forward=True, reduce_each=True)
        return [*pipelines.values(), *others]

    def next_setting(self):
        """None once nothing is left to try."""
        offers = []
        for kind in Kind:
            tried = {setting: each for setting, each in self.measured.items() if setting.kind is kind}
            has_fit = any(map(self.fits, tried.values()))
            rate = self.score if has_fit else lambda each: each.peak_bytes or math.inf
            order = [setting for setting, _ in sorted(tried.items(), key=lambda item: rate(item[1]))]
            untried = (new for old in order for new in self.neighbours(old) if new not in self.measured)
            if setting := next(untried, None):
                promise = min(self.score(each, 3 if has_fit else 1) for each in tried.values())
                offers.append((promise * (1 + HANDICAP * len(tried)), setting))
        return min(offers, key=lambda offer: offer[0])[1] if offers else None

    def neighbours(self, setting):
        """The likeliest gains come first. Those of a setting that is over the limit are leaner, or laid out anew."""
        counts, blocks, recomputed = self._counts(setting), self.job.blocks, setting.checkpointed
        fewer = [{"micro_batches": count} for count in counts if count < setting.micro_batches][-1:]
        more = [{"micro_batches": count} for count in counts if count > setting.micro_batches][:1]
        if not self.fits(self.measured[setting]):
            leaner = [{"checkpointed": count} for count in ((recomputed + blocks + 1) // 2, blocks)]
            changes = [*more, *leaner[:1], *self._layouts(setting), *leaner[1:]]
        elif recomputed:
            less = [{"checkpointed": count} for count in (recomputed // 2, recomputed - 1)]
            traded = [change | {"checkpointed": 0} for change in more]
            changes = [*traded, *less, *fewer, *self._layouts(setting), *more]
        else:
            traded = [change | {"checkpointed": blocks // 2} for change in fewer if self.job.memory_limit]
            changes = [*fewer, *more, *self._layouts(setting), *traded]
        found = [replace(setting, **change) for change in changes]
        return [each for each in found if each.kind not in SCHEDULES or each in self._pipelines]

    def _counts(self, setting):
        """The numbers of micro-batches that divide the samples which one rank sees."""
        samples = (
            self.job.batch // 2 if setting.kind in (Kind.DDP, Kind.FSDP, Kind.HYBRID) else self.job.batch
        )
        return [count for count in range(1, samples + 1) if samples % count == 0]

    def _layouts(self, setting):
        """Changes to anything but the micro-batches."""
        if setting.kind in SCHEDULES:
            alike = (
                e for e in self.guessed if (e.kind, e.micro_batches) == (setting.kind, setting.micro_batches)
            )
            best = {}
            for each in alike:
                best.setdefault(each.cuts, {"cuts": each.cuts, "checkpointed": each.checkpointed})
            by_chunks = {len(cuts): change for cuts, change in reversed(best.items())}
            cuts = setting.cuts
            moved = [(*cuts[:i], cuts[i] + by, *cuts[i + 1 :]) for i in range(len(cuts)) for by in (-1, 1)]
            return [
                *list(best.values())[:GUESSED_CUTS],
                *by_chunks.values(),
                *({"cuts": each} for each in moved),
            ]
        both, accumulates = (False, True), setting.micro_batches > 1
        replicated = {"zero": both, "bucket_mb": (1, 4, 25)}
        embedding = {"embedding": tuple(EmbeddingSplit) if self._has_embedding else ()}
        near = [n for n in (setting.data_blocks - 1, setting.data_blocks + 1) if 0 < n <= self.job.blocks]
        choices = {
            Kind.DDP: replicated,
            Kind.FSDP: {
                "reshard_after_forward": both,
                "one_group": both,
                "reduce_each": both if accumulates else (),
            },
            Kind.TP: {"sequence_parallel": both} | embedding,
            Kind.HYBRID: {"data_blocks": near} | replicated | embedding,
        }
        return [{name: value} for name, values in choices[setting.kind].items() for value in values]


def tune(ranks, job, seconds=SECONDS):
    """The best setting of each kind that has one within the limit, fastest first."""
    seconds *= 2 if job.memory_limit else 1
    deadline, tuning = time.monotonic() + seconds, Tuning(job, ranks.call(guess_pipelines, job))

    def measure(setting):
        lead = min((tuning.measured[each].seconds for each in tuning.ranking()), default=math.inf)
        try:
            tuning.measured[setting] = Measured(*ranks.call(trial, job, setting, 1.15 * lead, timeout=60))
        except RankError as error:
            print(f"  {setting.kind} fails with {setting}: {str(error).splitlines()[0]}", flush=True)
            tuning.measured[setting] = Measured(math.inf, 0)

    for setting in tuning.seeds():
        measure(setting)
    while time.monotonic() < deadline and len(tuning.measured) < TRIALS_A_SECOND * seconds:
        if not (setting := tuning.next_setting()):
            break
        measure(setting)
    ranking = tuning.ranking()
    results = ranks.call(in_turns, job, {each: each for each in ranking[:PLAYOFF]}, PLAYOFF_ROUNDS)
    ranking[:PLAYOFF] = sorted(results, key=lambda setting: results[setting].seconds)
    winners = {}
    for setting in ranking:
        winners.setdefault(setting.kind, setting)
    _report(tuning)
    return list(winners.values())


def _report(tuning):
    for kind in Kind:
        tried = {setting: each for setting, each in tuning.measured.items() if setting.kind is kind}
        if tried:
            setting, fastest = min(tried.items(), key=lambda item: item[1].seconds)
            over = fastest.peak_bytes > (tuning.job.memory_limit or 0)
            note = f", which is over the limit at {fastest.peak_bytes / 2**20:.1f} MiB" if over else ""
            print(
                f"  Tried {len(tried):2} of {kind}, down to {1e3 * fastest.seconds:.0f} ms with {setting}{note}"
            )
