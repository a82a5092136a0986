"""The rules of scheduling: the order, a step's budget, preemption, deadlines, and the guard against starvation.

Start at `ranking.py`.
"""
