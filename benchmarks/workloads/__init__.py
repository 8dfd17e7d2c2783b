"""The models, programs and data that the suites share."""
