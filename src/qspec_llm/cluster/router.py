"""Lets `placement` choose Serve's replicas."""

import asyncio
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from qspec_llm.cluster.placement import Seat, place


class PrefixRouter(RequestRouter):
    """For calls of `Replica.generate`, whose arguments it reads."""

    def initialize_state(self, **_: Any) -> None:
        self._seats: dict[ReplicaID, Seat] = {}

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._seats = {
            r.replica_id: self._seats.get(r.replica_id) or Seat(**r.replica_metadata["seat"])
            for r in replicas
        }
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True
        job, identity = pending_request.args
        # If none matches, any will refuse the job. To wait here would hold up other requests.
        alike = [r for r in candidate_replicas if r.replica_metadata["identity"] == identity]
        replicas = {self._seats[r.replica_id]: r for r in alike or candidate_replicas}
        ranked = place(job.prompts[0], list(replicas))
        # Requests that come together are all placed before the first is sent and counted.
        chosen = replicas[ranked[0]].replica_id
        self._count(chosen, 1)
        asyncio.get_running_loop().call_soon(self._count, chosen, -1)
        return [[replicas[seat]] for seat in ranked]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._count(replica_id, 1)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._count(replica_id, -1)

    def _count(self, replica_id: ReplicaID, change: int) -> None:
        if seat := self._seats.get(replica_id):
            seat.load = max(seat.load + change, 0)
