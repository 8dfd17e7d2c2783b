"""The chunk loop, its deferred primitive and the selection of its size."""
