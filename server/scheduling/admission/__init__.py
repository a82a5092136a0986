"""The frontend's decisions: who may queue, on which replica, and how long they will wait.

Start at `controller.py`.
"""
