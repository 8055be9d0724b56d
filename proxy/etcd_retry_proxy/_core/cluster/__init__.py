"""Who is healthy, who leads, which cluster this is, and where a call goes."""
