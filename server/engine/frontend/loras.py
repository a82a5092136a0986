"""Keeps the engines supplied with LoRA adapters, for as long as a name or an open request refers to each."""

from collections import Counter

from headway.engine.frontend.replicas import ReplicaClient, ReplicaPool
from headway.engine.frontend.request_state import Observer, RequestState, Status
from headway.engine.processing.loras import Lora, LoraRegistry


class LoraSupply(Observer):
    """Sends each adapter to every engine ahead of its requests. So no engine reads a file, not even in a restart."""

    def __init__(self, registry: LoraRegistry, pool: ReplicaPool) -> None:
        self._registry = registry
        self._pool = pool
        self._uses = Counter(lora.weights.id for lora in registry)

    def load(self, lora: Lora, *, replace: bool) -> None:
        old = self._registry.add(lora, replace=replace)
        self._uses[lora.weights.id] += 1
        for replica in self._pool.replicas.values():
            replica.send_lora(lora.weights)
        if old:
            self._release(old)

    def unload(self, name: str) -> None:
        self._release(self._registry.remove(name))

    def supply(self, replica: ReplicaClient) -> None:
        for lora in self._registry:
            replica.send_lora(lora.weights)

    def on_status(self, request: RequestState) -> None:
        if lora := request.submission.lora:
            if request.status is Status.TOKENIZING:
                self._uses[lora.weights.id] += 1
            elif not request.is_open:
                self._release(lora)

    def _release(self, lora: Lora) -> None:
        self._uses[lora_id := lora.weights.id] -= 1
        if not self._uses[lora_id]:
            del self._uses[lora_id]
            for replica in self._pool.replicas.values():
                replica.drop_lora(lora_id)
