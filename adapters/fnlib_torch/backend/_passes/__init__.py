"""Transformations of the graphs from Dynamo and AOTAutograd that precede lowering."""
