"""Attention: its weights in `modules`, and in `forms` the choice among ways to compute it."""
