"""Runs replicas of the engine on Ray Serve. Ray is imported only here, and only for `--replicas`.

Start at `deployment.py`.
"""
