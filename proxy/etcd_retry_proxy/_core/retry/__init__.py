"""May this be sent again, and what may the caller be told? The whole safety argument is in this package.

It has no I/O, clock or randomness: events go in, and steps come out for a driver in `_calls` to carry out.
Read it in this order.

| Module       | Question that it answers                                                           |
|--------------|------------------------------------------------------------------------------------|
| `methods`    | What kind of call is this: harmless to repeat, or a write?                         |
| `txn`        | Is this Txn read-only, or of a shape that can apply only once?                     |
| `outcomes`   | What does this error prove: not applied, unknown, or final?                        |
| `ledger`     | Given a request's attempts so far, may another go out, and is there an answer?     |
| `delivery`   | When and where does the next attempt go? It sends only what its ledger allows.     |
| `steps`      | What is a delivery given, and what does it tell its driver to do?                  |
| `receipts`   | With `--exactly-once`: how is a write wrapped, and how is its reply rebuilt?       |
| `settling`   | What became of one wrapped copy, and may the write go out again?                   |
| `slots`      | Which slot may a copy use, and what if none is free?                               |
| `membership` | May a membership change go out again, and do the member lists show that it worked? |
| `budget`     | Can the process afford another retry, or another waiting call?                     |

A write goes out a second time in only three ways. Its ledger has proof that every earlier attempt did not
apply. Or it has a shape that etcd can apply only once: a guarded Txn, or a membership change that etcd
refuses to repeat. Or its receipt proves that the earlier copy did not apply and now never can. That
includes a copy that etcd refused before applying it. If a trial shows that the receipt was the reason, as
with no rights on its prefix, the write goes out again without one.
"""
