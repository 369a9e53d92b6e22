"""Which replica gets a request. A router runs in the front's process."""

from collections import defaultdict
from typing import Any

from ray.serve.experimental.round_robin_router import RoundRobinRouter
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tensorrt_llm.serve.routing import PrefixRouter, json_object, prefix_names

_TRIES_OF_THE_BEST = 5  # Ray gives each twice the time of the last, from 0.1 s up to 1 s.


class PrefixRequestRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._prefixes: PrefixRouter[ReplicaID] = PrefixRouter()
        self._unfinished: defaultdict[ReplicaID, set[str]] = defaultdict(set)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the first rank in which a replica responds."""
        replicas, fields = {each.replica_id: each for each in candidate_replicas}, None
        for gone in self._unfinished.keys() - replicas.keys():
            self._prefixes.forget(gone)
            del self._unfinished[gone]
        if pending_request:
            pending_request.routing_context.should_backoff = True
            fields = json_object(pending_request.args[0].body)
        if not fields:
            return [candidate_replicas]
        best = self._prefixes.choose(prefix_names(fields), {each: len(self._unfinished[each]) for each in replicas})
        return [[replicas[best]]] * _TRIES_OF_THE_BEST + [candidate_replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._unfinished[replica_id].add(pending_request.metadata.internal_request_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._unfinished[replica_id].discard(internal_request_id)


ROUTERS: dict[str, type[RequestRouter]] = {"prefix": PrefixRequestRouter, "round_robin": RoundRobinRouter}
