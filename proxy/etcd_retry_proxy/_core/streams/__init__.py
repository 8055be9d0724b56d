"""Streams that outlive their members. Each event returns the `steps` to take, and may move `wake_at`.

lifecycle     where a Watch or LeaseKeepAlive stream is attached, and when it moves or ends
search        which other member would take it
quorum_reads  the reads that new watches wait for
watch         the messages of Watch, with `progress`, `catch_up` and `cutting`
keepalive     the messages of LeaseKeepAlive
listing       RangeStream, with `chunks`
"""
