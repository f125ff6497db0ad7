"""One dependency graph across hosts, streams and ranks: how it is built, changed and replayed."""
