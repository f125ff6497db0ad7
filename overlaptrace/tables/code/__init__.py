"""Leads from a row to the module and the line of code that launched it."""
