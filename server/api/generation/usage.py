"""Counts what each API key's requests use, and saves that to the store in the background."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from headway.engine.client import Observer, SequenceState
from headway.engine.processing.outputs import RequestOutput
from headway.errors import StoreError
from headway.store import usage
from headway.store.database import Store
from headway.store.tables import new_id
from headway.store.usage import Tally, Usage

SAVE_PERIOD_S = 5
PATIENCE_S = 3
MAX_UNSAVED_ROWS = 100_000  # while the store is down. Clients choose priorities, and each has a row


class UsageMeter(Observer):
    """Counts tokens as they are computed, so a request that is abandoned counts too."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._id = new_id("meter_")
        self._unsaved, self._being_sent = Tally(), Tally()
        self._number = 0  # of the tally that is being sent
        self._saving = asyncio.Lock()

    def on_token(self, sequence: SequenceState, output: RequestOutput, now_s: float) -> None:
        if not self._store.is_enabled or len(self._unsaved) >= MAX_UNSAVED_ROWS:
            return
        if sequence.begins_prompt(output):
            used = Usage(int(output.index == 0), output.prompt_tokens, output.cached_tokens, len(output.token_ids))
        else:
            used = Usage(output_tokens=len(output.token_ids))
        self._unsaved.add(sequence.request.tenant.name, output.priority, used)

    async def save(self) -> None:
        """Does what it can in a few seconds. A tally whose fate is unknown is sent again by the next call."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S), self._saving:
                await self._send()
                self._being_sent, self._unsaved, self._number = self._unsaved, Tally(), self._number + 1
                await self._send()

    async def _send(self) -> None:
        if self._being_sent:
            await self._store.write(usage.save_once, self._id, self._number, self._being_sent)
            self._being_sent = Tally()

    @asynccontextmanager
    async def saving_regularly(self) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(SAVE_PERIOD_S)
                await self.save()

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            task.cancel()
            await self.save()
