"""How messages are delimited on the socket between the frontend and an engine process: each follows its length."""

import contextlib
import socket
import struct

LENGTH = struct.Struct("<Q")
READ_BYTES = 1 << 16


def framed(frame: bytes) -> bytes:
    return LENGTH.pack(len(frame)) + frame


class FrameReader:
    """Takes whole frames from a socket, and never waits for one."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self.has_ended = False  # the other end is closed, and all that it sent has been read

    def read(self) -> list[bytes]:
        with contextlib.suppress(BlockingIOError):
            while not self.has_ended:
                self._receive()
        frames = []
        while len(self._buffer) >= LENGTH.size:
            if len(self._buffer) < (end := LENGTH.size + LENGTH.unpack_from(self._buffer)[0]):
                break
            frames.append(bytes(self._buffer[LENGTH.size : end]))
            del self._buffer[:end]
        return frames

    def _receive(self) -> None:
        try:
            data = self._connection.recv(READ_BYTES, socket.MSG_DONTWAIT)
        except ConnectionResetError:  # it has left something of ours unread
            data = b""
        self._buffer += data
        self.has_ended = not data
