"""Chooses an engine for each job, and samples jobs for the warmer to replay on the others."""

from collections import Counter
from collections.abc import Mapping, Set

from warmlane.internal.v1.warmer_pb2 import Sample
from warmlane_common.telemetry import tracing
from warmlane_router.engines import scoring
from warmlane_router.engines.affinity import Affinity, leading_blocks
from warmlane_router.engines.link import Link
from warmlane_router.jobs.generation import Generation
from warmlane_router.jobs.job import Job
from warmlane_router.warming.sample_queue import SampleQueue


class EngineSelector:
    def __init__(self, sample_queue: SampleQueue) -> None:
        self._sample_queue = sample_queue
        self._affinity = Affinity[Link]()
        self._serving: Set[Link] = set()
        self._unread: dict[Job, tuple[Link, int]] = {}
        self._unread_tokens = Counter[Link]()

    def choose(self, job: Job, links: list[Link], own: Mapping[Link, int]) -> Link:
        """`own` counts the lane's streams. Call `release` when the job answers or ends."""
        tenant, estimate = job.tenant, job.ticket.estimate
        movable = _if_movable(job, len(links))
        # An adapter's files can be replaced under the same name, on engines that keep running.
        version = f"{job.model} {links[0].models[job.model].digest}"
        blocks = leading_blocks(version, movable.request) if movable else []
        hits = self._affinity.hits(tenant, blocks)
        engines = {
            link: scoring.Occupancy(
                threads=max(1, link.load.threads),
                sequences=link.sequences,
                own_sequences=own.get(link, 0),
                unread_tokens=self._unread_tokens[link],
                hit_tokens=hits.get(link, 0),
                token_thread_seconds=link.load.token_thread_seconds,
            )
            for link in links
        }
        chosen = scoring.choose(engines, estimate)
        unread_tokens = max(0, estimate.prompt_tokens - hits.get(chosen, 0))
        self._unread[job] = chosen, unread_tokens
        self._unread_tokens[chosen] += unread_tokens
        recurs = self._affinity.note(tenant, blocks, chosen)
        # A request that has lost an engine may be what killed it.
        if movable and not job.engines and self._sample_queue.wants(recurs):
            self._sample_queue.add(_sample(movable, chosen))
        return chosen

    def release(self, job: Job) -> None:
        if job in self._unread:
            link, tokens = self._unread.pop(job)
            self._unread_tokens -= Counter({link: tokens})

    def keep_engines(self, serving: Set[Link]) -> None:
        """Forgets the prefixes of engines that have gone, since they return with an empty cache."""
        if self._serving - serving:
            self._affinity.keep_engines(serving)
        self._serving = serving

    def forget(self, tenant: str) -> None:
        self._affinity.forget(tenant)
        self._sample_queue.forget(tenant)


def _if_movable(job: Job, engines: int) -> Generation | None:
    """Returns the job if it leaves a prefix in a cache, and another engine could use that."""
    if isinstance(job, Generation) and job.cached and (engines > 1 or job.rpc.standbys):
        return job
    return None


def _sample(generation: Generation, link: Link) -> Sample:
    return Sample(
        tenant=generation.tenant,
        request=generation.request,
        models=list(dict.fromkeys([generation.model, *generation.rpc.standbys])),
        engine=link.address,
        trace_context=tracing.carrier(generation.rpc.span),
    )
