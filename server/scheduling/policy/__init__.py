"""Who goes first: the order, deadlines, shares, and who is preempted.

Start at `ranking.py`.
"""
