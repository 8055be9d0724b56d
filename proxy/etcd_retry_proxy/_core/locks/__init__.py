"""etcd's lock and election recipes, as sequences of ordinary calls. No member ever holds a waiting call.

Keys, order, replies and error texts are those of client/v3/concurrency, which a member runs for these
methods. So direct callers and clientv3's own Mutex can share a lock with the proxy's callers.

| Module       | What it holds                                                               |
|--------------|-----------------------------------------------------------------------------|
| `recipe`     | The events and steps of every recipe                                        |
| `line`       | The keys under one name, and the requests that read and change them         |
| `contest`    | Lock and Campaign, and the argument that a lock has one holder              |
| `withdrawal` | Taking a key out of the line when its caller has left                       |
| `release`    | Unlock and Resign                                                           |
| `election`   | Proclaim, Leader and Observe                                                |
"""
