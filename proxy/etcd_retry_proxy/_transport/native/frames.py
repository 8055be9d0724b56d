"""The numbers and layouts of RFC 9113."""

import struct
from enum import IntEnum
from typing import Final

PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

HEADER: Final = struct.Struct(">IBI")
"""The payload's size and the frame's type in one word, then the flags and the stream's ID."""
HEADER_BYTES: Final = 9

# Types and flags are plain numbers, since reading an enum's member costs more than parsing a frame's header.
DATA: Final = 0
HEADERS: Final = 1
PRIORITY: Final = 2
RST_STREAM: Final = 3
SETTINGS: Final = 4
PUSH_PROMISE: Final = 5
PING: Final = 6
GOAWAY: Final = 7
WINDOW_UPDATE: Final = 8
CONTINUATION: Final = 9

END_STREAM: Final = 0x01
ACK: Final = 0x01
END_HEADERS: Final = 0x04
PADDED: Final = 0x08
HAS_PRIORITY: Final = 0x20

LARGEST: Final = 2**31 - 1
"""Of windows and of stream IDs. As a mask, it clears the reserved bit before either."""
DEFAULT_WINDOW_BYTES: Final = 65_535
DEFAULT_FRAME_BYTES: Final = 2**14
LARGEST_FRAME_BYTES: Final = 2**24 - 1
DEFAULT_TABLE_BYTES: Final = 4_096

SETTING: Final = struct.Struct(">HI")


class Setting(IntEnum):
    HEADER_TABLE_SIZE = 1
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Error(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    SETTINGS_TIMEOUT = 4
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    CONNECT_ERROR = 10
    ENHANCE_YOUR_CALM = 11
    INADEQUATE_SECURITY = 12
    HTTP_1_1_REQUIRED = 13

    @classmethod
    def _missing_(cls, value: object) -> "Error":
        return cls.INTERNAL_ERROR  # RFC 9113, section 7.


class ProtocolError(Exception):
    """The peer has broken a rule or a limit, and the connection cannot go on."""

    def __init__(self, cause: str, error: Error = Error.PROTOCOL_ERROR) -> None:
        super().__init__(cause)
        self.error = error


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def settings(values: dict[Setting, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(SETTING.pack(*item) for item in values.items()))


def window_update(stream_id: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def rst_stream(stream_id: int, error: Error) -> bytes:
    return frame(RST_STREAM, 0, stream_id, error.to_bytes(4))


def goaway(last_stream_id: int, error: Error, cause: str) -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + error.to_bytes(4) + cause.encode())
