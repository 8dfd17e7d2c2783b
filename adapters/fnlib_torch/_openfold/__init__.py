"""Integration with OpenFold3: `accelerate`, `chunk_layer` and `ChunkSizeTuner`."""
