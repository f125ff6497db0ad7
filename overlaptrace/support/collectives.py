"""Kinds of collective that both a trace's tables and the link model tell apart."""

POINT_TO_POINT = ("send", "recv", "send_recv")
ONE_SHARE_STAYS = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
"""Of the buffer, one rank's share never crosses the link."""
