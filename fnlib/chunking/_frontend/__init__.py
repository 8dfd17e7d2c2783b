"""Validate the arguments of `chunk`, trace its function and check that rows are independent."""
