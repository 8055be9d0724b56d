"""Who is healthy, who leads, which history this is, and where a call goes.

There are three steps, in one direction. Trackers *observe*, and each has a verdict. One table *judges* the
verdicts into a member's state. One function *routes* from the states. Read it in this order.

| Module                  | Question that it answers                                             |
|-------------------------|----------------------------------------------------------------------|
| `report`                | What does a member say of itself?                                    |
| `liveness`              | Does it answer, and does it have a quorum?                           |
| `latency`, `samples`    | Is it much slower than another?                                      |
| `past_writes`           | Are its writes much slower than they used to be?                     |
| `revisions`             | Do its revisions agree with the others', and with what clients saw?  |
| `member`, `endpoint`    | What is kept for one connection, and from one to the next?           |
| `history`, `succession` | Is it part of the history that is served, and may another take over? |
| `memory`                | What is held against other histories, through a restart too?         |
| `precedence`            | So what is its state?                                                |
| `leadership`            | Who leads?                                                           |
| `quorum`                | How many voters are left?                                            |
| `view`                  | Which member gets which call?                                        |
| `handover`              | Should the leader be asked to hand over, and to whom?                |
| `state`                 | `Cluster` takes the events, and runs the three steps.                |

`silence` judges one connection, `discovery` says which members to dial, and `summary` and `advice` put the
state into words. None of them chooses a route.
"""
