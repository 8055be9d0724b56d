"""Every bound of the native transport. `docs/transport.md` lists those that a client can meet.

None is `Final`, or the compiler would copy it into its users, where no test could lower it.
"""

from typing import Final

from etcd_retry_proxy._core.account import Tally

_KIB = 1 << 10
_MIB = 1 << 20

# On any peer

FRAME_BYTES = 16 * _KIB
HEADER_LIST_BYTES = _MIB
HEADER_FIELDS = 256
OWED_BYTES = 4 * _MIB
"""Output that flow control does not cover, such as acknowledgements, for a peer that does not read."""

# On clients

IDLE_FRAMES = 32_768
"""A burst of frames that carry no work, such as pings and hasty resets."""
IDLE_FRAMES_PER_SECOND = 2_000
HASTY_RESET_SECONDS = 0.05
"""A client that cancels a call later than this has merely stopped waiting."""
METADATA_BYTES = 256 * _KIB
"""Well under the 1 MiB at which etcd, over TLS, closes the connection that other clients' calls share."""
CONNECTIONS = 16_384
HANDSHAKE_SECONDS = 10.0
"""For the TLS handshake, and again for the HTTP/2 preface."""
STREAMS_PER_CONNECTION = 16_384
STREAMS = 65_536
REQUEST_WINDOW_BYTES = 32 * _KIB
LARGE_REQUEST_BYTES = 4 * _MIB
"""The messages larger than their window that may be arriving at once on a connection. One always may."""
STALLED_SECONDS = 0.05
"""Once those have brought less than a frame in this time, from a client that answers, others may begin."""
LAST_CALLS_SECONDS = 1.0
"""How long a shutdown waits for a client to confirm that it will start no more calls."""
UNREAD_REPLIES = 1_024
"""A connection with more of these gets no new call while `REPLY_BYTES` is exceeded."""

# On replies

REPLY_WINDOW_BYTES = 64 * _KIB
WIDEST_WINDOW_BYTES = 2 * _MIB
WINDOW_GROWTH_BYTES = 16 * _MIB
"""What all streams together may add to their windows. Replies in parts may add as much again."""
LARGE_REPLY_BYTES = 16 * _MIB
"""As `LARGE_REQUEST_BYTES`, on a connection to a member."""
LONG_REPLY_BYTES = 4 * _MIB
"""A longer reply is offered in parts."""
REPLY_BYTES = 32 * _MIB
"""While replies hold more than this, each one that is larger than its window is offered in parts.
A watch's message is cut if it would take them past this."""

# On sending

QUEUED_BYTES = 64 * _KIB
"""A stream with more than this to send is not writable."""
WRITE_BYTES = 256 * _KIB
"""Roughly the most that one write gives a socket, and what the socket may hold before it is given no more."""
CONNECTIONS_PER_LINK = 1_024


# Memory belongs to the process, so these are shared by every link and listener in it.
stream_growth: Final = Tally()
reply_growth: Final = Tally()
"""Apart from the streams', since a watch that was once busy keeps its wide window for as long as it lives."""
