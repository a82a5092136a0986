"""The entry point of a rank other than 0. `Leader` starts it, with the descriptor of its channel and its own id."""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from typing import TYPE_CHECKING

from headway import host
from headway.engine.distributed.channel import Channel, FollowerConfig, FollowerReport
from headway.errors import StartupError, starting

if TYPE_CHECKING:
    from headway.engine.runner.base import Runner

PEER_LOST_WAIT_S = 5


def load(channel: Channel) -> "Runner":
    start = channel.receive(FollowerConfig)
    with starting(f"load {start.config.model!r}"):
        from headway.engine.core.startup.loading import load_follower  # imported late: torch takes seconds

        return load_follower(start, channel)


def run(channel: Channel) -> None:
    try:
        runner = load(channel)
    except StartupError as error:
        if isinstance(error.__cause__, ConnectionError):
            raise error.__cause__ from None
        channel.send(FollowerReport(failure=str(error)))
        signal.pause()  # rank 0 ends us once it has the reason
    from headway.engine.distributed.ranks import follow

    gc.freeze()  # else every full collection walks all of torch, and stalls a step
    follow(channel, runner)


def main() -> None:
    host.die_with_parent()
    if os.getppid() != int(sys.argv[2]):
        return  # rank 0 died before that
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the whole group, and it is for rank 0
    host.give_way_to_wakers()
    faulthandler.enable()
    try:
        run(Channel(int(sys.argv[1])))
    except Exception as error:
        if isinstance(error, ConnectionError):
            time.sleep(PEER_LOST_WAIT_S)  # so that rank 0 finds the rank that died, and not this one
        traceback.print_exc()
        os._exit(1)  # without waiting for a GPU that waits for its peers


if __name__ == "__main__":
    main()
