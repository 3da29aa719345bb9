"""Finds the request that crashes engines, among the innocent ones that were running beside it.

Most crashes are no request's fault, so after one crash every job resumes at once. A job that was
running in two crashes in a row is a suspect. Suspects resume half at a time, in a trial. If the
engine survives a trial, half of the rest are tried next. If it crashes, the trial is halved.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warmlane_router.jobs.job import Job

_SUSPECT_CRASHES = 2
_GUILTY_CRASHES = 3
# A crash loses the tokens that the engine had not yet reported. Repeating those proves nothing, so
# a job is cleared only by more new tokens than one report holds.
_CLEARING_RESULTS = 8


@dataclass
class _Record:
    crashes: int  # In a row, with the job running.
    results: int  # The tokens or vectors that the job had at the last of them.


class CrashRetry:
    def __init__(self) -> None:
        self._records: dict[Job, _Record] = {}
        self._trials: dict[str, set[Job]] = {}  # By model: the suspects that are on an engine now.

    def blame(self, running: Sequence[Job]) -> Job | None:
        """Counts a crash against these jobs. Returns the culprit, once only one is left."""
        for job in running:
            self._records[job] = _Record(self._crashes(job) + 1, job.results)
        guilty = [job for job in running if self._crashes(job) >= _GUILTY_CRASHES]
        if len(guilty) != 1:
            return None
        # The crashes are explained, so the model's other suspects need no trial.
        model = guilty[0].model
        self._records = {job: r for job, r in self._records.items() if job.model != model}
        self._trials.pop(model, None)
        return guilty[0]

    def choose(self, waiting: Sequence[Job]) -> list[Job]:
        """Returns those of the waiting jobs that may resume now, in their order."""
        chosen = {job for job in waiting if self._crashes(job) < _SUSPECT_CRASHES}
        for model in {job.model for job in waiting if job not in chosen} - self._trials.keys():
            of_model = [job for job in waiting if job.model == model]
            most_crashes = max(map(self._crashes, of_model))
            suspects = [job for job in of_model if self._crashes(job) == most_crashes]
            self._trials[model] = set(suspects[: max(1, len(suspects) // 2)])
            chosen |= self._trials[model]
        return [job for job in waiting if job in chosen]

    def is_cleared(self, job: Job) -> bool:
        """Whether a blamed job has got well past the point of its last crash."""
        record = self._records.get(job)
        return record is not None and job.results >= record.results + _CLEARING_RESULTS

    def forget(self, job: Job) -> bool:
        """For a job that has ended or is cleared. Returns whether the next trial may begin."""
        self._records.pop(job, None)
        return self.leave_trial(job)

    def leave_trial(self, job: Job) -> bool:
        """Returns whether the job was the last one in its trial."""
        if was_last := self._trials.get(job.model) == {job}:
            del self._trials[job.model]
        else:
            self._trials.get(job.model, set()).discard(job)
        return was_last

    def _crashes(self, job: Job) -> int:
        return record.crashes if (record := self._records.get(job)) else 0
